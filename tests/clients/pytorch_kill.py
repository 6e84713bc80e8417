"""Kills one of three ranks of unmodified PyTorch. The others must fail within 5 s, and name it.

python3 tests/clients/pytorch_kill.py LIBRARY

Run it without MPS.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 3
VICTIM = 1
DEADLINE = 5


def run_rank(rank, folder):
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    while True:
        ones = torch.ones(1000, device="cuda")
        dist.all_reduce(ones)
        if ones.sum().item() == 1000 * RANKS:
            Path(f"{folder}/{rank}.running").touch()


def launch(library, folder):
    environment = os.environ | {
        "LD_PRELOAD": str(Path(library).resolve()),
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "ALLFOLD_RECORD_DIR": folder,
    }
    logs = [Path(f"{folder}/{rank}.log") for rank in range(RANKS)]
    command = [sys.executable, __file__, "--rank", folder]
    children = [
        subprocess.Popen([*command, str(rank)], env=environment, stderr=log.open("w"))
        for rank, log in enumerate(logs)
    ]
    try:
        while len(list(Path(folder).glob("*.running"))) < RANKS:
            assert all(child.poll() is None for child in children), [log.read_text() for log in logs]
            time.sleep(0.1)
        children[VICTIM].kill()
        start = time.monotonic()
        for rank in set(range(RANKS)) - {VICTIM}:
            assert children[rank].wait(timeout=start + DEADLINE - time.monotonic()) != 0
            text = logs[rank].read_text()
            assert (
                f"rank {VICTIM} (host {os.uname().nodename}, pid {children[VICTIM].pid}) has died" in text
            ), text
        print(f"the others had failed after {time.monotonic() - start:.1f} s, and named rank {VICTIM}")
    finally:
        for child in children:
            child.kill()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", folder, rank]:
            run_rank(int(rank), folder)
        case [library]:
            with tempfile.TemporaryDirectory() as folder:
                launch(library, folder)
        case _:
            sys.exit(__doc__)

"""Starts an unmodified client, and makes sure that allfold did the work."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *place]


def statuses_of(commands, variables):
    """Runs the commands side by side."""
    children = [subprocess.Popen(command, env=os.environ | variables) for command in commands]
    return [child.wait() for child in children]


def run_all(commands, variables):
    assert not any(statuses_of(commands, variables)), "a process failed"


def run_on_allfold(allfold, commands, ranks, variables=()):
    run_logged([[allfold, "run", "--", *command] for command in commands], ranks, dict(variables))


def run_logged(commands, ranks, variables):
    """Together the commands must start every rank."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": f"{folder}/%p.log",
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        }
        run_all(commands, settings | variables)
        log = "".join(path.read_text() for path in Path(folder).glob("*.log"))
        for rank in range(ranks):
            assert f"allfold INFO rank {rank} of {ranks}" in log, f"rank {rank} did not use allfold: {log}"


def run_beside_nccl(allfold, commands, ranks, variables=()):
    """Runs `commands()` on allfold. Then it tells whether they pass on ALLFOLD_TEST_NCCL, which they need not."""
    run_on_allfold(allfold, commands(), ranks, variables)
    if not (nccl := os.environ.get("ALLFOLD_TEST_NCCL")):
        return print("not run on NCCL, which ALLFOLD_TEST_NCCL would name")
    settings = {"LD_PRELOAD": nccl, "NCCL_DEBUG": "VERSION", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    statuses = statuses_of([["timeout", "120", *it] for it in commands()], settings | dict(variables))
    print("on NCCL it", f"fails with {statuses}" if any(statuses) else "passes too")

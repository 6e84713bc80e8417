"""Trains a small model with DDP and FSDP on unmodified PyTorch, and compares with one process.

python3 tests/clients/pytorch.py LIBRARY PROCESSES...
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from launching import run_logged
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 20
BATCH = 64


def new_model(seed):
    torch.manual_seed(seed)
    layers = [nn.Linear(61, 1027), nn.Tanh(), nn.Linear(1027, 1500), nn.Tanh(), nn.Linear(1500, 7)]
    return nn.Sequential(*layers).cuda()


def train(model, rank=0, ranks=1):
    """Trains on this rank's share of each batch, and returns the outputs for a batch that is new."""
    random = torch.Generator().manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, 61, generator=random).cuda().chunk(ranks)[rank]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs[:, :7].sin()).backward()
        optimizer.step()
    with torch.no_grad():
        return model(torch.randn(BATCH, 61, generator=random).cuda())


def sharded(model):
    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


def compare_with_one_process(rank, ranks):
    expected = train(new_model(0))
    ways = {
        # The ranks start apart, so DDP's broadcast matters too.
        "DDP": lambda: DistributedDataParallel(new_model(rank)),
        "FSDP": lambda: FullyShardedDataParallel(new_model(0)),
        "FSDP2": lambda: sharded(new_model(0)),
    }
    for name, make in ways.items():
        outputs = train(make(), rank, ranks)
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5)
        if rank == 0:
            print(f"{name}, {ranks} processes: within {(outputs - expected).abs().max():.1e} of one process")
    alone = train(new_model(0), rank, ranks)
    assert (alone - expected).abs().max() > 1e-2, "the comparison must notice gradients that were not shared"


def run_rank(rank, ranks, folder):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    compare_with_one_process(rank, ranks)
    dist.destroy_process_group()


def launch(library, ranks):
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            [sys.executable, __file__, "--rank", str(ranks), folder, str(rank)] for rank in range(ranks)
        ]
        run_logged(commands, ranks, {"LD_PRELOAD": str(Path(library).resolve())})


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", ranks, folder, rank]:
            run_rank(int(rank), int(ranks), folder)
        case [library, *counts] if counts:
            for count in counts:
                launch(library, int(count))
        case _:
            sys.exit(__doc__)

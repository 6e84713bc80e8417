"""Runs unmodified PyTorch's ways to use NCCL under torchrun, on four ranks.

python3 tests/clients/pytorch_modes.py ALLFOLD
"""

import sys

import torch
import torch.distributed as dist
from launching import run_on_allfold, torchrun
from pytorch import compare_with_one_process, new_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS = 4
# Enough elements for a call to try to make no copy.
LARGE = 20_000_000


def filled(value, count=1000):
    return torch.full((count,), float(value), device="cuda")


def tensor_parallel(rank):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64)).cuda()
    inputs = torch.randn(8, 64, device="cuda")
    expected = model(inputs)
    parallelize_module(
        model, init_device_mesh("cuda", (RANKS,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    torch.testing.assert_close(model(inputs) + 0, expected, rtol=0, atol=1e-5)


def pipeline(rank):
    layers, values = new_model(0), torch.ones(5, 61, device="cuda")
    stages = [layers[:1], layers[1:2], layers[2:4], layers[4:]]
    with torch.no_grad():
        for stage in stages[:rank]:
            values = stage(values)
        for _ in range(3):
            received = torch.zeros_like(values) if rank > 0 else values
            if rank > 0:
                dist.recv(received, rank - 1)
            torch.testing.assert_close(received, values)
            if rank + 1 < RANKS:
                dist.send(stages[rank](received), rank + 1)


def uneven_all_to_all(rank):
    counts = [[(sender + 2 * receiver) % 5 * 1001 for receiver in range(RANKS)] for sender in range(RANKS)]
    incoming = [row[rank] for row in counts]
    sent = torch.cat([filled(10 * rank + peer, count) for peer, count in enumerate(counts[rank])])
    received = filled(-1, sum(incoming))
    dist.all_to_all_single(received, sent, incoming, counts[rank])
    assert received.equal(torch.cat([filled(10 * peer + rank, count) for peer, count in enumerate(incoming)]))


def subgroups(rank):
    groups, values = [dist.new_group([parity, parity + 2]) for parity in range(2)], filled(rank)
    dist.all_reduce(values, group=groups[rank % 2])
    assert values.equal(filled(2 + 2 * (rank % 2)))


def cuda_graph(rank):
    for count in [1000, LARGE]:
        values, graph = filled(0, count), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(values.mul_(2))
        for step in range(10):
            values.fill_(rank + step)
            graph.replay()
            assert values.equal(filled(2 * (6 + RANKS * step), count))


def memory_that_is_given_back(rank):
    for step in range(12):
        values = filled(rank + step, LARGE)
        dist.all_reduce(values)
        assert values.equal(filled(6 + RANKS * step, LARGE))
        del values
        if step % 4 == 3:
            torch.cuda.empty_cache()


def run_rank():
    torch.cuda.set_device(dist.get_node_local_rank() % torch.cuda.device_count())
    dist.init_process_group("nccl", device_id=torch.cuda.current_device())
    rank = dist.get_rank()
    compare_with_one_process(rank, RANKS)
    for mode in [
        tensor_parallel,
        pipeline,
        uneven_all_to_all,
        subgroups,
        cuda_graph,
        memory_that_is_given_back,
    ]:
        mode(rank)
        if rank == 0:
            print(f"{mode.__name__}: right")
    dist.destroy_process_group()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank"]:
            run_rank()
        case [allfold]:
            unusual = {
                "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
                "PYTORCH_ALLOC_CONF": "expandable_segments:True",
                "ALLFOLD_IPC_CACHE_MIB": "512",
            }
            for variables in [{}, unusual]:
                print(f"PyTorch {torch.__version__} with {variables}")
                run_on_allfold(
                    allfold, [[sys.executable, *torchrun(RANKS), __file__, "--rank"]], RANKS, variables
                )
        case _:
            sys.exit(__doc__)

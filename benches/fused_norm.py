"""Times the fused norm within a decoded token. docs/benchmarking.md has the method."""

import ctypes
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

BLOCKS, ROWS, WIDTH, HIDDEN, EPSILON = 48, 8, 2048, 4096, 1e-6
ROUNDS, REPLAYS = 21, 20
NCCL_BFLOAT16 = 9


@triton.jit
def add_and_normalise(
    data: tl.tensor, residual: tl.tensor, weight: tl.tensor, width: tl.constexpr, epsilon: tl.constexpr
) -> None:
    places = tl.program_id(0) * width + tl.arange(0, width)
    factors = tl.load(weight + tl.arange(0, width))
    state = (tl.load(data + places).to(tl.float32) + tl.load(residual + places)).to(tl.bfloat16)
    tl.store(residual + places, state)
    wide = state.to(tl.float32)
    tl.store(data + places, wide * tl.rsqrt(tl.sum(wide * wide) / width + epsilon) * factors)


def microseconds(graph: torch.cuda.CUDAGraph) -> float:
    """Of one block."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    dist.all_reduce(torch.zeros(1))
    graph.replay()
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end) / (REPLAYS * BLOCKS))


def main() -> None:
    torch.cuda.set_device(dist.get_node_local_rank() % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(torch.zeros(1, device="cuda"))
    # PyTorch has no public way to its communicator.
    world: Any = dist.group.WORLD
    comm = ctypes.c_void_p(world._get_backend(torch.device("cuda"))._comm_ptr())
    library = ctypes.CDLL("libnccl.so.2")
    torch.manual_seed(0)
    ups, downs = (torch.randn(2, BLOCKS, HIDDEN, WIDTH, device="cuda") / 64).bfloat16().chunk(ranks, 2)[rank]
    start, weight = (torch.randn(shape, device="cuda").bfloat16() for shape in [(ROWS, WIDTH), (WIDTH,)])

    def call(name: str, buffers: list[Tensor], *others: object) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        pointers = (ctypes.c_void_p(it.data_ptr()) for it in buffers)
        if library[name](*pointers, *others, comm, stream) != 0:
            raise RuntimeError(f"{name} has failed")

    def fused(change: Tensor, residual: Tensor) -> None:
        shape = [ctypes.c_size_t(ROWS), ctypes.c_size_t(WIDTH), ctypes.c_float(EPSILON)]
        call("allfoldAllReduceRmsNorm", [change, change, residual, weight], *shape, NCCL_BFLOAT16)

    def sum_alone(change: Tensor, _residual: Tensor) -> None:
        call("ncclAllReduce", [change, change], ctypes.c_size_t(ROWS * WIDTH), NCCL_BFLOAT16, 0)

    def apart(change: Tensor, residual: Tensor) -> None:
        sum_alone(change, residual)
        add_and_normalise[(ROWS,)](change, residual, weight, WIDTH, EPSILON, num_warps=8)

    def token(finish: Callable[[Tensor, Tensor], None]) -> Tensor:
        states, residual = start, start.clone()
        for up, down in zip(ups, downs, strict=True):
            states = torch.nn.functional.silu(states @ up.T) @ down
            finish(states, residual)
        return states

    # On a shared GPU, the first use of a kernel must not meet a peer that already waits in a collective.
    add_and_normalise[(ROWS,)](token(lambda *_: None), start.clone(), weight, WIDTH, EPSILON, num_warps=8)
    graphs, results = [], []
    for finish in (fused, apart, sum_alone, lambda *_: None):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append(token(finish))
    rounds = [[microseconds(graph) for graph in graphs] for _ in range(ROUNDS)]
    dist.all_reduce(torch.zeros(1))
    if not (results[0] - results[1]).float().norm() < 0.05 * results[1].float().norm():
        raise RuntimeError("the tokens differ")
    *times, bare = map(statistics.median, zip(*rounds, strict=True))
    one, two, least = (time - bare for time in times)
    if rank == 0:
        print(
            f"{ranks} ranks: to a block's {bare:.2f} µs the fused call adds {one:.2f}, "
            f"two kernels {two:.2f} ({two / one:.2f}), and the sum alone {least:.2f}"
        )
    graphs.clear()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

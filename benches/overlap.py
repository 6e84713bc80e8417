"""Times a matrix product beside an all-gather of 256 MiB, for each library and CTA policy, and prints JSON.

ci/with-mps python3 benches/overlap.py ALLFOLD_LIBRARY NCCL_LIBRARY RANKS

docs/benchmarking.md has the method.
"""

import ctypes
import json
import os
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

BYTES, ROUNDS, STEPS = 256 << 20, 9, 10
FORMS = ("out of place", "in place")
POLICIES = {"default": 0, "efficiency": 1, "zero": 2}

Work = Callable[[], object]


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


class Buffer:
    """Bytes of `ncclMemAlloc`, in the form that PyTorch takes."""

    def __init__(self, address: int | None, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def config(policy: int) -> bytes:
    """A `ncclConfig_t` of release 2.27."""
    unset = -(1 << 31)
    return struct.pack(
        "QII4iP2iP4i", 72, 0xCAFEBEEF, 22700, *[unset] * 4, 0, unset, unset, 0, unset, policy, unset, unset
    )


def all_gathers(path: str, policy: int, on_windows: bool, stream: torch.cuda.Stream) -> list[Work]:
    """Makes a communicator, and checks a first call in each of the forms."""
    library, rank, ranks = ctypes.CDLL(path), dist.get_rank(), dist.get_world_size()

    def call(name: str, *arguments: object) -> None:
        if code := getattr(library, name)(*arguments):
            raise RuntimeError(f"{name} of {path} has failed with {code}")

    def buffer(size: int) -> torch.Tensor:
        address, window = c_void_p(), c_void_p()
        call("ncclMemAlloc", byref(address), c_size_t(size))
        if on_windows:
            call("ncclCommWindowRegister", comm, address, c_size_t(size), byref(window), 1)
        return torch.as_tensor(Buffer(address.value, size), device="cuda")

    unique, comm = UniqueId(), c_void_p()
    if rank == 0:
        call("ncclGetUniqueId", byref(unique))
    ids = [bytes(unique)]
    dist.broadcast_object_list(ids)
    call(
        "ncclCommInitRankConfig", byref(comm), ranks, UniqueId.from_buffer_copy(ids[0]), rank, config(policy)
    )
    part, whole = buffer(BYTES // ranks), buffer(BYTES)
    expected = torch.randint(256, [BYTES], dtype=torch.uint8, device="cuda")

    def checked(own: torch.Tensor) -> Work:
        whole.zero_()
        own.copy_(expected.chunk(ranks)[rank])
        buffers = (c_void_p(own.data_ptr()), c_void_p(whole.data_ptr()), c_size_t(len(own)))
        work = partial(call, "ncclAllGather", *buffers, 1, comm, c_void_p(stream.cuda_stream))
        meet()
        work()
        meet()
        if not torch.equal(whole, expected):
            raise RuntimeError(f"the all-gather of {path} is wrong")
        return work

    return [checked(part), checked(whole.chunk(ranks)[rank])]


def meet() -> None:
    torch.cuda.synchronize()
    dist.barrier()


def microseconds(steps: dict[str, Work]) -> dict[str, float]:
    """The median time of each step. They take turns, and a round counts as long as its slowest rank took."""
    seconds = torch.empty(len(steps), ROUNDS, dtype=torch.float64)
    for turn in range(ROUNDS):
        for number, step in enumerate(steps.values()):
            meet()
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            torch.cuda.synchronize()
            seconds[number, turn] = (time.perf_counter() - start) / STEPS
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return {
        name: 1e6 * statistics.median(rounds) for name, rounds in zip(steps, seconds.tolist(), strict=True)
    }


def profile(work: Work, trace: Path) -> list[dict[str, object]]:
    """What the GPU does for one call. It fails if a kernel has more than a warp."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        meet()
        work()
        meet()
    profiler.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    if any(
        it["args"]["grid"] + it["args"]["block"] != [1, 1, 1, 32, 1, 1]
        for it in events
        if it.get("cat") == "kernel"
    ):
        raise RuntimeError("a kernel has moved the data")
    return [
        {"name": it["name"], "us": it["dur"]}
        | {key: it["args"].get(key) for key in ("grid", "block", "bytes")}
        for it in sorted(events, key=lambda it: it.get("ts", 0))
        if it.get("cat") in ("kernel", "gpu_memcpy")
    ]


def run_rank(rank: int, ranks: int, libraries: dict[str, str], folder: str) -> None:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    left, right = (torch.randn(rows, 8192, dtype=torch.bfloat16, device="cuda") for rows in (4096, 8192))
    product = partial(torch.mm, left, right, out=left @ right)

    def both(gather: Work) -> None:
        side.wait_stream(main)
        gather()
        product()
        main.wait_stream(side)

    forms = {}
    for name, path in libraries.items():
        forms[f"{name}, no windows"] = all_gathers(path, 0, False, side)
        forms |= {f"{name}, {it}": all_gathers(path, policy, True, side) for it, policy in POLICIES.items()}
    results: list[dict[str, object]] = []
    for number, form in enumerate(FORMS):
        gathers = {name: works[number] for name, works in forms.items()}
        together = microseconds({name: partial(both, gather) for name, gather in gathers.items()})
        results.append(
            {"form": form, "together": together, "alone": microseconds({"product": product, **gathers})}
        )
    # The profiler slows all that follows it.
    results[0]["profile"] = profile(forms["allfold, zero"][0], Path(folder, f"trace{rank}.json"))
    if rank == 0:
        print(*map(json.dumps, results), sep="\n", flush=True)
    # The communicators end with the process.
    meet()
    os._exit(0)


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    libraries, ranks = {"allfold": sys.argv[1], "NCCL": sys.argv[2]}, int(sys.argv[3])
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if ranks > torch.cuda.device_count():
        # The ranks that wait must leave room for the kernels of the one that they wait for.
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=str(64 // ranks))
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (ranks, libraries, folder), ranks)


if __name__ == "__main__":
    main()

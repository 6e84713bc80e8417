"""Runs unmodified vLLM's ctypes wrapper of NCCL on two processes: on a GPU if there is one, else on the host.

python3 tests/clients/with_vllm.py ALLFOLD
"""

import sys
import tempfile
import time
from pathlib import Path

from launching import run_on_allfold

RANKS, COUNT = 2, 100_000


def share_id(nccl, rank, path):
    if rank == 0:
        path.with_suffix(".new").write_bytes(bytes(nccl.ncclGetUniqueId()))
        path.with_suffix(".new").rename(path)
    while not path.exists():
        time.sleep(0.05)
    return nccl.unique_id_from_bytes(path.read_bytes())


def run_rank(rank, path):
    import torch
    from vllm.distributed.device_communicators import pynccl_wrapper as wrapper

    nccl, device = wrapper.NCCLLibrary(), "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [(torch.arange(RANKS * COUNT, device=device) % 50 + other).bfloat16() for other in range(RANKS)]
    comm = nccl.ncclCommInitRank(RANKS, share_id(nccl, rank, path), rank)
    kind = wrapper.ncclDataTypeEnum.from_torch(torch.bfloat16)
    add = wrapper.ncclRedOpTypeEnum.from_torch(torch.distributed.ReduceOp.SUM)

    def swap(source, target, count, kind, comm, stream):
        nccl.ncclGroupStart()
        nccl.ncclSend(source, count, kind, 1 - rank, comm, stream)
        nccl.ncclRecv(target, count, kind, 1 - rank, comm, stream)
        nccl.ncclGroupEnd()

    def check(function, arguments, expected):
        output = torch.full_like(expected, -1)
        function(inputs[rank].data_ptr(), output.data_ptr(), *arguments, comm, None)
        assert output.equal(expected), function.__name__

    check(nccl.ncclAllReduce, [RANKS * COUNT, kind, add], sum(inputs))
    check(nccl.ncclReduce, [RANKS * COUNT, kind, add, 1], sum(inputs) if rank == 1 else inputs[0] * 0 - 1)
    check(nccl.ncclReduceScatter, [COUNT, kind, add], sum(inputs).chunk(RANKS)[rank])
    nccl.ncclCommSuspend(comm, 1)
    nccl.ncclCommResume(comm)
    nccl.ncclCommWindowDeregister(comm, nccl.ncclCommWindowRegister(comm, inputs[0].data_ptr(), 4096, 1))
    check(nccl.ncclAllGather, [RANKS * COUNT, kind], torch.cat(inputs))
    check(nccl.ncclBroadcast, [RANKS * COUNT, kind, 1], inputs[1])
    check(swap, [RANKS * COUNT, kind], inputs[1 - rank])
    nccl.ncclCommAbort(comm)
    print(f"vLLM {sys.modules['vllm'].__version__}, rank {rank} on {device}: all results are right")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", path, rank]:
            run_rank(int(rank), Path(path))
        case [allfold]:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, "--rank", f"{folder}/id"]
                run_on_allfold(allfold, [[*command, str(rank)] for rank in range(RANKS)], RANKS)
        case _:
            sys.exit(__doc__)

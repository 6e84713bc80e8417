"""Runs unmodified PyTorch's symmetric memory on its NCCL backend, with two ranks.

python3 tests/clients/pytorch_symmetric.py ALLFOLD
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from launching import run_beside_nccl, torchrun

RANKS, COUNT = 2, 1024


def run_rank():
    torch.cuda.set_device(dist.get_node_local_rank() % torch.cuda.device_count())
    dist.init_process_group("nccl", device_id=torch.cuda.current_device())
    rank, group = dist.get_rank(), dist.group.WORLD.group_name
    inputs = [torch.arange(COUNT, device="cuda").float() + 5000 * other for other in range(RANKS)]
    symmetric.set_backend("NCCL")
    dist.barrier()
    values = symmetric.empty(COUNT, dtype=torch.float32, device=inputs[0].device).copy_(inputs[rank])
    handle = symmetric.rendezvous(values, group)
    # PyTorch 2.11 does not clear it.
    handle.get_signal_pad(rank).zero_()
    dist.barrier()
    assert handle.get_buffer(1 - rank, (COUNT,), torch.float32).equal(inputs[1 - rank])
    print(f"PyTorch {torch.__version__}, rank {rank}: the peer's buffer is right")
    assert torch.ops.symm_mem.one_shot_all_reduce(values, "sum", group).equal(sum(inputs))
    dist.all_reduce(values)
    assert values.equal(sum(inputs))
    print(f"PyTorch {torch.__version__}, rank {rank}: its own all-reduce and the library's are right")
    dist.destroy_process_group()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank"]:
            run_rank()
        case [allfold]:
            run_beside_nccl(allfold, lambda: [[sys.executable, *torchrun(RANKS), __file__, "--rank"]], RANKS)
        case _:
            sys.exit(__doc__)

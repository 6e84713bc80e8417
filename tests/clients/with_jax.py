"""Runs unmodified JAX's collectives on two processes.

python3 tests/clients/with_jax.py ALLFOLD
"""

import sys

from launching import free_port, run_beside_nccl

RANKS = 2


def run_rank(address, rank):
    import jax
    import numpy as np
    from jax import lax

    jax.distributed.initialize(address, RANKS, rank, local_device_ids=[0], coordinator_bind_address=address)
    parts = [np.arange(2000, dtype=np.float32).reshape(RANKS, -1) + 5000 * other for other in range(RANKS)]
    # A rank sends its first element to rank 0, and its next two to rank 1.
    starts, sizes = np.int32([0, 1]), np.int32([1, 2])
    ragged = np.concatenate([part[0, rank : 2 * rank + 1] for part in parts] + [np.zeros(2 - 2 * rank)])

    def ragged_all_to_all(part):
        own = lax.axis_index("ranks")
        places = [starts, sizes, own * sizes, jax.numpy.full(RANKS, own + 1)]
        return lax.ragged_all_to_all(part[0], jax.numpy.zeros(4), *places, axis_name="ranks")

    calls = {
        "psum": (lambda part: lax.psum(part, "ranks"), sum(parts)),
        "all_gather": (lambda part: lax.all_gather(part, "ranks"), np.stack(parts)),
        "psum_scatter": (lambda part: lax.psum_scatter(part, "ranks"), sum(parts)[rank]),
        "all_to_all": (lambda part: lax.all_to_all(part, "ranks", 0, 0), np.stack(parts)[:, rank]),
        "ppermute": (lambda part: lax.ppermute(part, "ranks", [(0, 1), (1, 0)]), parts[1 - rank]),
        "ragged_all_to_all": (ragged_all_to_all, ragged),
    }
    for name, (call, expected) in calls.items():
        np.testing.assert_array_equal(jax.pmap(call, "ranks")(parts[rank][None]), expected[None], name)
    print(f"JAX {jax.__version__}, rank {rank}: {', '.join(calls)} are right")


def commands():
    command = [sys.executable, __file__, "--rank", f"127.0.0.1:{free_port()}"]
    return [[*command, str(rank)] for rank in range(RANKS)]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", address, rank]:
            run_rank(address, int(rank))
        case [allfold]:
            run_beside_nccl(allfold, commands, RANKS, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
        case _:
            sys.exit(__doc__)

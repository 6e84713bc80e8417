"""Runs unmodified CuPy's binding of NCCL, with two ranks in one thread.

python3 tests/clients/with_cupy.py ALLFOLD
"""

import sys

from launching import run_on_allfold

RANKS, COUNT = 2, 100_000


def run_ranks():
    import cupy
    from cupy.cuda import nccl

    communicators, kind = nccl.NcclCommunicator.initAll([0] * RANKS), nccl.NCCL_FLOAT32
    inputs = [cupy.arange(RANKS * COUNT, dtype=cupy.float32) + rank for rank in range(RANKS)]

    def check(name, arguments, expected):
        outputs = [cupy.full_like(each, -1) for each in expected]
        nccl.groupStart()
        for communicator, source, target in zip(communicators, inputs, outputs, strict=True):
            getattr(communicator, name)(source.data.ptr, target.data.ptr, *arguments, 0)
        nccl.groupEnd()
        cupy.testing.assert_array_list_equal(outputs, expected, name)

    check("allReduce", [RANKS * COUNT, kind, nccl.NCCL_SUM], [sum(inputs)] * RANKS)
    check("broadcast", [RANKS * COUNT, kind, 1], [inputs[1]] * RANKS)
    check("reduceScatter", [COUNT, kind, nccl.NCCL_SUM], cupy.split(sum(inputs), RANKS))
    check("allGather", [RANKS * COUNT, kind], [cupy.concatenate(inputs)] * RANKS)
    print(f"CuPy {cupy.__version__}: all results are right")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--ranks"]:
            run_ranks()
        case [allfold]:
            run_on_allfold(allfold, [[sys.executable, __file__, "--ranks"]], RANKS)
        case _:
            sys.exit(__doc__)

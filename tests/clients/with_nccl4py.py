"""Runs NVIDIA's unmodified nccl4py, with two ranks in one thread on the first GPU.

python3 tests/clients/with_nccl4py.py ALLFOLD
"""

import sys

import numpy as np
from launching import run_on_allfold

RANKS, COUNT = 2, 1000


class Array:
    """float32 elements in NCCL's memory."""

    def __init__(self, values):
        values = np.asarray(values, np.float32)
        self.shape, self.memory = values.shape, nccl.mem_alloc(values.nbytes)
        self.address = int(self.memory.handle)
        interface = {"shape": self.shape, "typestr": "<f4", "data": (self.address, False), "version": 3}
        self.__cuda_array_interface__ = interface
        assert not driver.cuMemcpyHtoDAsync(self.address, values, values.nbytes, 0)[0]

    def read(self):
        values = np.empty(self.shape, np.float32)
        assert not driver.cuMemcpyDtoHAsync(values, self.address, values.nbytes, 0)[0]
        return values


def each(comms, call):
    with nccl.group():
        return [call(comm, rank) for rank, comm in enumerate(comms)]


def check(comms, name, call, expected):
    inputs = [Array(values) for values in INPUTS]
    outputs = [Array(np.full_like(values, -1)) for values in expected]
    each(comms, lambda comm, rank: call(comm, inputs[rank], outputs[rank]))
    np.testing.assert_array_equal([output.read() for output in outputs], expected, name)


def collectives(comms):
    total, both, unused = sum(INPUTS), np.concatenate(INPUTS), np.full(RANKS * COUNT, -1)
    halves, ring = [np.split(values, RANKS) for values in INPUTS], nccl.NCCLCollConfig(alg_selection="Ring")
    scaled = [comm.create_pre_mul_sum(2.0 + comm.rank, nccl.FLOAT32) for comm in comms]
    calls = {
        "allreduce": (lambda comm, *two: comm.allreduce(*two, nccl.SUM), [total] * 2),
        "config": (lambda comm, *two: comm.allreduce(*two, nccl.MAX, config=ring), [INPUTS[1]] * 2),
        "PreMulSum": (
            lambda comm, *two: comm.allreduce(*two, scaled[comm.rank]),
            [2 * total + INPUTS[1]] * 2,
        ),
        "reduce": (lambda comm, *two: comm.reduce(*two, nccl.AVG, root=1), [unused, total / 2]),
        "broadcast": (lambda comm, *two: comm.broadcast(*two, root=1), [INPUTS[1]] * 2),
        "allgather": (lambda comm, *two: comm.allgather(*two), [both] * 2),
        "reduce_scatter": (lambda comm, *two: comm.reduce_scatter(*two, nccl.SUM), np.split(total, RANKS)),
        "alltoall": (lambda comm, *two: comm.alltoall(*two), np.hstack(halves)),
        "gather": (lambda comm, *two: comm.gather(*two, root=0), [both, np.tile(unused, 2)]),
        "scatter": (lambda comm, *two: comm.scatter(*two, root=0), halves[0]),
        "send": (lambda comm, a, b: (comm.send(a, 1 - comm.rank), comm.recv(b, 1 - comm.rank)), INPUTS[::-1]),
    }
    for name, (call, expected) in calls.items():
        check(comms, name, call, expected)


def one_sided(comms):
    assert all(comm.host_rma_support and not comm.device_api_support for comm in comms)
    inputs, parts = [Array(values) for values in INPUTS], [Array(0 * values) for values in INPUTS]
    each(comms, lambda comm, rank: comm.register_buffer(inputs[rank]))
    windows = each(comms, lambda comm, rank: comm.register_window(parts[rank]))
    each(comms, lambda comm, rank: comm.put_signal(inputs[rank], 1 - rank, windows[rank]))
    each(comms, lambda comm, rank: comm.signal(1 - rank))
    each(comms, lambda comm, rank: comm.wait_signal(nccl.WaitSignalDesc(peer=1 - rank, op_count=2)))
    np.testing.assert_array_equal([part.read() for part in parts], INPUTS[::-1])


def life_cycle(comms):
    each(comms, lambda comm, _: comm.suspend())
    assert [comm.get_mem_stat(nccl.NcclCommMemStat.GPU_MEM_SUSPENDED) for comm in comms] == [1, 1]
    each(comms, lambda comm, _: comm.resume())
    turned = each(comms, lambda comm, rank: comm.split(color=0, key=-rank))
    assert [comm.rank for comm in turned] == [1, 0]
    check(turned, "split", lambda comm, *two: comm.broadcast(*two, root=0), [INPUTS[1]] * 2)
    turned[1].abort()
    turned[0].revoke()
    alone = turned[0].shrink([0])
    assert (alone.rank, alone.nranks) == (0, 1)
    each(comms, lambda comm, _: comm.finalize())
    for comm in [alone, turned[0], *comms]:
        comm.destroy()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--ranks"]:
            import nccl.core as nccl
            from cuda.bindings import driver
            from cuda.core import Device

            Device(0).set_current()
            INPUTS = [np.arange(RANKS * COUNT, dtype=np.float32) + rank for rank in range(RANKS)]
            communicators = nccl.Communicator.init_all([0] * RANKS)
            for part in [collectives, one_sided, life_cycle]:
                part(communicators)
            print(f"nccl4py {nccl.__version__}: all results are right; it sees {nccl.get_version().libnccl}")
        case [allfold]:
            run_on_allfold(allfold, [[sys.executable, __file__, "--ranks"]], RANKS)
        case _:
            sys.exit(__doc__)

"""Opens NCCL by each name or path that is given, and checks an all-reduce on two host ranks."""

import ctypes
import os
import sys

os.environ["CUDA_VISIBLE_DEVICES"] = ""
INT32, SUM = 2, 0

for name in sys.argv[1:]:
    nccl = ctypes.CDLL(name)
    comms = (ctypes.c_void_p * 2)()
    assert nccl.ncclCommInitAll(comms, 2, None) == 0
    values = [ctypes.c_int(1), ctypes.c_int(20)]
    assert nccl.ncclGroupStart() == 0
    for comm, value in zip(comms, values, strict=True):
        data, count = ctypes.byref(value), ctypes.c_size_t(1)
        assert nccl.ncclAllReduce(data, data, count, INT32, SUM, ctypes.c_void_p(comm), None) == 0
    assert nccl.ncclGroupEnd() == 0
    assert [value.value for value in values] == [21, 21]
    assert all(nccl.ncclCommDestroy(ctypes.c_void_p(comm)) == 0 for comm in comms)
    print(f"{name}: the sum is right")

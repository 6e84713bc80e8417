// The kernels of NVLS: the interpreter with multicast operands, and their test.

#include "interpreter.cuh"

KERNEL(allfold_multicast_f32, Launch, launch) { interpret<Switched<Summand::F32>>(launch); }
KERNEL(allfold_multicast_f16, Launch, launch) { interpret<Switched<Summand::F16>>(launch); }
KERNEL(allfold_multicast_bf16, Launch, launch) { interpret<Switched<Summand::Bf16>>(launch); }

// Sums a vector of floats at one multicast address, and stores that to another.
KERNEL(allfold_multicast_probe, Vector, from_and_to) {
  await_predecessor();
  alias_fence();
  Vector sum{};
  load_sum<Summand::F32>(thread_index() == 0, from_and_to.low, sum);
  store_all(thread_index() == 0, from_and_to.high, sum);
  release_fence();
}

// The kernels that move none of the caller's data.

#include "gate.cuh"

// Carries part of an image that is too long for one launch's arguments. Being a kernel, it is ordered
// by the stream and kept by a graph, with no host buffer whose life we would have to track.
KERNEL(allfold_upload, Upload, upload) {
  await_predecessor();
  for (u32 word = thread_index(); word < upload.words; word += block_threads()) {
    store_own(upload.target + 4 * word, upload.image[word]);
  }
}

// Tests a link. It loads a vector in the way that peers' buffers are read, and stores it in the way that slots are written.
KERNEL(allfold_probe, Vector, from_and_to) {
  await_predecessor();
  Vector value{};
  load_buffer(thread_index() == 0, from_and_to.low, value);
  store_slot(thread_index() == 0, from_and_to.high, value);
}

// Copies where the peers have mapped a rank's two IPC registrations, or zeros if any has yet to. Peers answer when they please, and
// all channels of the zero-copy task that follows must see the same.
KERNEL(allfold_claim, Claim, claim) {
  const u32 buffer = warp_thread() / ALL_PAIRS_RANKS, reader = warp_thread() % ALL_PAIRS_RANKS;
  const bool works = buffer < 2 && reader < claim.ranks && claim.lines[buffer % 2] != 0;
  const u64 start = works ? load_relaxed(claim.lines[buffer] + reader * sizeof(u64)) : 0;
  const bool is_pending = warp_any(start & PENDING);
  await_predecessor();
  if (works) store_own(claim.target + warp_thread() * sizeof(u64), is_pending ? 0 : start);
}

KERNEL(allfold_gate, Gate, gate) {
  await_predecessor();
  if (thread_index() == 0) arrive(gate);
}

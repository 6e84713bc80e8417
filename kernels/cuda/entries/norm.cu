// The epilogue of a fused all-reduce: it adds a residual to the sums, and normalises each row by its root mean square.
//
// A block takes a row at a time, and a thread every `BLOCK_THREADS`th vector of it. That fixes the order in which squares are added,
// whatever the call, and crates/exec/src/cpu/norm.rs keeps to it. A warp's vectors are then one slice in LL. So in a one-shot call
// with one slice for each channel, the warp makes that step itself, and takes the sums from its registers. Its messages are those
// of the all-pairs kernel, so its peers may run either.

#include "all_pairs.cuh"

// Ends a small sum that has sent its message, and given up on a peer. After an abort the result means nothing.
template <class Element, u32 FAN>
OUT_OF_LINE Vector checked_sum(const AllPairs& call, u32 channel) {
  Channel<Ll, 1, FAN> it{call, true, channel, 0};
  typename decltype(it)::Hop hop;
  it.only_slice(call.task.input).load(hop.at[0]);
  if (!it.load_connectors()) return {};
  it.count++;
  if (it.receive(hop, false)) it.template reduce<Element>(hop);
  it.store_count();
  return hop.at[0].payload(0);
}

// Gives every thread the sum over the block.
template <class Real>
DEVICE Real block_sum(Real value, u32 thread) {
  using Bits = decltype(as_bits(value));
#pragma unroll
  for (u32 distance = 1; distance < WARP_THREADS; distance *= 2) {
    value += as_float(Bits(warp_read(as_bits(value), thread % WARP_THREADS ^ distance)));
  }
  Real* of_warps = reinterpret_cast<Real*>(block_memory());
  if (thread % WARP_THREADS == 0) of_warps[thread / WARP_THREADS] = value;
  block_sync();
  const u32 warps = block_threads() / WARP_THREADS;
  Real total = 0;
#pragma unroll
  for (u32 warp = 0; warp < BLOCK_THREADS / WARP_THREADS; warp++) {
    const Real part = of_warps[warp];
    total += warp < warps ? part : 0;
  }
  return total;
}

// `Real` has more bits than an element, so that a result is within a unit of its last place. With a `FAN` it makes the sums, and all
// is aligned. With 0 it finds them in the output.
template <class Element, class Real, u32 FAN>
DEVICE void normalise(const Norm& norm) {
  using Row = Values<Element>;
  constexpr u32 PITCH = BLOCK_THREADS * sizeof(Vector);
  const u32 thread = thread_index(), first = thread * sizeof(Vector);
  const auto load = [&](u64 row, u32 at) {
    Vector vector{};
    if (FAN != 0 || norm.is_aligned) load_buffer(at < norm.row_bytes, row + at, vector);
    else vector = load_unaligned(row + at, int(norm.row_bytes - at));
    return vector;
  };
  const auto store = [&](u64 row, u32 at, Vector vector) {
    if (FAN != 0 || norm.is_aligned) store_buffer(at < norm.row_bytes, row + at, vector);
    else store_unaligned(row + at, int(norm.row_bytes - at), vector);
  };
  u64 start = u64(block_index()) * norm.row_bytes;
#pragma unroll 1
  for (bool is_last = false; !is_last; start += u64(grid_blocks()) * norm.row_bytes) {
    is_last = start + u64(grid_blocks()) * norm.row_bytes >= norm.bytes;
    const u64 output = norm.output + start, residual = norm.residual + start;
    // The thread's last vectors stay in registers. All threads of a warp make the same rounds.
    Vector state, weights;
    Real squares = 0;
    u32 at = first;
#pragma unroll 1
    for (bool goes_on = true; goes_on; at += PITCH) {
      goes_on = at + PITCH - first % Ll::PAYLOAD < norm.row_bytes;
      Batch<Ll, 1> sum{};
      const auto load_others = [&] { state = load(residual, at), weights = load(norm.weight, at); };
      if constexpr (FAN == 0) {
        await_predecessor();
        if (is_last) admit_successor();
        load_others();
        sum.payload(0) = load(output, at);
      } else {
        const u32 channel = u32(start + at) / Ll::PAYLOAD;
        const auto on_heard = [&] { if (is_last && !goes_on) admit_successor(); };
        const u64 count = Channel<Ll, 1, FAN>{norm.call, true, channel, 0}.template small_sum<Element>(sum, load_others, on_heard);
        if (__builtin_expect(count == 0, false)) sum.payload(0) = checked_sum<Element, FAN>(norm.call, channel);
      }
      state = Row::unpack(sum.payload(0)).update([added = Row::unpack(state)](float value, u32 i) { return value + added.at[i]; }).pack();
      store(residual, at, state);
      Row::unpack(state).update([&](float value, u32) { return squares += Real(value) * Real(value), value; });
    }
    const Real total = block_sum(squares, thread);
    const Real scale = 1 / square_root(total / Real(norm.row_bytes / sizeof(typename Element::Stored)) + Real(norm.epsilon));
#pragma unroll 1
    for (;; state = load(residual, at - PITCH), weights = load(norm.weight, at - PITCH)) {
      at -= PITCH;
      const Row factors = Row::unpack(weights);
      store(output, at, Row::unpack(state).update([&](float value, u32 i) { return float(Real(value) * scale * Real(factors.at[i])); }).pack());
      if (at == first) break;
    }
    if (!is_last) block_sync();
  }
}

template <class Element, class Real>
DEVICE void run_norm(const Norm& norm) {
  if (norm.sums) with_fan(norm.call.ranks, [&](auto fan) { normalise<Element, Real, fan.value>(norm); });
  else normalise<Element, Real, 0>(norm);
}

KERNEL(allfold_norm_f32, Norm, norm) { run_norm<Float<Ieee<u32, float>>, double>(norm); }
KERNEL(allfold_norm_f16, Norm, norm) { run_norm<Float<Half>, float>(norm); }
KERNEL(allfold_norm_bf16, Norm, norm) { run_norm<Float<Bfloat>, float>(norm); }

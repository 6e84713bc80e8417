// Waits, and the note that passes a call's op tag beside its data.
//
// A rank takes no data that comes with the op tag of another call. It tells its host of both calls, and waits to be aborted.
// src/op_tag.rs makes op tags, and reads and writes notes for the CPU.
#pragma once

#include "../protocols/formats.cuh"
#include "op_count.cuh"

// The word is `ABORTED` once any of the rank's waits has given up, and else 0. What follows on the stream may be made from
// unfinished output, so no later task may send anything.
DEVICE u64 aborted_address(const Task& task) { return task.state + offsetof(CommState, aborted); }

// Whether the latest zero-copy task has done its call.
DEVICE bool is_done(const Task& task) { return load_own<u64>(task.state + offsetof(CommState, is_done)) != 0; }

// Tells the host of a wait and looks at its command. Accesses to one line of host memory queue up, and hold up every
// kernel on the GPU. So one of a rank's waits does this for all, about twice a millisecond.
DEVICE bool check_abort(const Task& task) {
  const u64 looked = task.state + offsetof(CommState, looked), aborted = aborted_address(task);
  const u64 now = nanoseconds() >> 19;
  if (load_uncached(looked) == now) return load_acquire(aborted) != 0;
  store_idly(looked, now);
  tell_of_wait(task.abort, task.state, task.op_tag, op_count_index(task));
  const Command command = Command(load_acquire(task.abort + COMMAND));
  if (command == Command::Wait) return false;
  if (command == Command::Trap) trap();
  // A call that is given up says so, so that its peers are not left waiting.
  store_relaxed(task.abort + GAVE_UP, 1);
  store_relaxed(aborted, ABORTED);
  return true;
}

// A thread's waits lie in the way of every small call, so they keep this out of line. Those of a warp have no registers to spare for that.
OUT_OF_LINE bool check_abort_apart(const Task& task) { return check_abort(task); }
template <bool TOGETHER>
DEVICE bool gives_up(const Task& task) { return TOGETHER ? warp_any(check_abort(task)) : check_abort_apart(task); }

// Counts the polls of a wait, which looks for an abort only now and then.
struct Spin {
  u32 polls = 0;

  DEVICE bool is_due() { return __builtin_expect(++polls % SPINS_PER_CHECK == 0, false); }
  DEVICE bool is_aborted(const Task& task) { return is_due() && gives_up<false>(task); }
  DEVICE bool warp_is_aborted(const Task& task) { return is_due() && gives_up<true>(task); }
};

// A note lies as LL data does, and `count` notes or messages have gone before it. Its flag is never zero, because the
// place may not have been written yet, and never `count`, with which LL slots are rewritten.
DEVICE Vector note_flags(u64 count) { return Ll::flags((count + 1) | 1u << 31); }

DEVICE void post_note(u64 address, u64 count, u64 word) {
  store_slot(true, address, Ll::encode({{{word, 0}}}, note_flags(count), 0).at[0]);
}

// If so, it tells the host.
DEVICE bool is_another_call(const Task& task, u64 op_tag) {
  const bool one_lacks_history = u32(op_tag) == 0 || u32(task.op_tag) == 0;
  if ((op_tag ^ task.op_tag) >> (one_lacks_history ? 32 : 0) == 0) return false;
  store_relaxed(task.abort + MET_ANOTHER_CALL, task.op_tag >> 32 << 32 | op_tag >> 32);
  return true;
}

// Holds a call that cannot end. For a thread, or with `TOGETHER` for a whole warp.
template <bool TOGETHER>
DEVICE void await_abort(const Task& task) {
  while (!gives_up<TOGETHER>(task)) {}
}

// Awaits the note of an op tag, and checks it. Returns false if aborted.
DEVICE bool await_op_tag(const Task& task, u64 address, u64 count) {
  for (Spin spin; !spin.is_aborted(task);) {
    Vector wire{};
    load_slot(true, address, wire);
    if (Ll::flag(wire) != note_flags(count).low) continue;
    if (!is_another_call(task, Ll::decode({{wire}}, 0).at[0].low)) return true;
    await_abort<false>(task);
    break;
  }
  return false;
}

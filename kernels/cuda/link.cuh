// One end of a link: a bounded queue of slots in the receiver's memory.
//
// The receiver returns a credit, the count of slots that it has read, to the sender's memory. So both
// ends only ever poll their own memory. One thread of a team works each port.
#pragma once

#include "protocols.cuh"

// Counts the turns of a wait, and looks at the abort word now and then: it lies in host memory.
struct Patience {
  u32 turns = 0;
  DEVICE bool exhausted(const Task& task) { return ++turns % 1024 == 0 && load_acquire(task.abort) != 0; }
};

// A port while a team uses it.
struct OpenPort {
  Port port;
  u64 slot, flag;  // Of the message in hand.
};

// Returns false if the wait was aborted.
template <class Wire>
DEVICE bool acquire_slot(OpenPort& open, const Task& task) {
  Port& port = open.port;
  const u64 count = port.count;
  if (port.sends || !Wire::FLAGGED) {
    const u64 needed = count + 1 - (port.sends ? task.slots : 0);
    for (Patience patience; i64(port.seen - needed) < 0; port.seen = load_acquire(port.poll)) {
      if (patience.exhausted(task)) return false;
    }
  }
  open.slot = port.slots + (u32(count) & (task.slots - 1)) * task.slot_bytes;
  open.flag = count + 1;

  // LL flags have 32 bits, and short messages leave old flags behind. Each slot is therefore rewritten
  // with a past flag every 2^20 messages, the last time just before the flags wrap.
  if (Wire::PAYLOAD == Ll::PAYLOAD && port.sends && (u32(open.flag) + task.slots) % (1 << 20) < task.slots) {
#pragma unroll 1
    for (u32 at = 0; at < task.slot_bytes; at += sizeof(Vector)) store_slot(open.slot + at, {count << 32, count << 32});
  }
  return true;
}

// Called after the team's barrier, which follows every access to the slot.
template <class Wire>
DEVICE void release_slot(OpenPort& open) {
  Port& port = open.port;
  port.count = open.flag;
  if (!port.sends) {
    // A credit needs no fence: every load from the slot has returned, since its value was used.
    store_relaxed(port.post, open.flag);
  } else if (!Wire::FLAGGED) {
    store_release(port.post, open.flag);
  }
}

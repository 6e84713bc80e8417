// One end of a link: a bounded queue of slots in the receiver's memory.
//
// The receiver returns a credit, the count of slots that it has read, to the sender's memory. So both ends only ever poll
// their own memory. The first line of a slot is for an op tag, which the messages of a call's first slice have.
//
// Each connector has its own protocol. One that cannot carry the task's flags holds plain data, as in Simple.
#pragma once

#include "../sync/note.cuh"

// Connectors live in device memory between launches, because a graph freezes arguments.
DEVICE u64 connector_address(const Task& task, u32 channel, u32 index) {
  return task.connectors + (u64(channel) * task.connector_pitch + index) * sizeof(Connector);
}

template <class Format>
DEVICE bool has_flags(const Connector& connector) { return Format::FLAGGED && connector.counts_at == 0; }

// Takes the connector's next slot, and gives the address of its data. With `has_op_tag` it sends or checks the op tag.
// Returns 0 if aborted.
template <class Format>
DEVICE u64 acquire_slot(Connector& connector, const Task& task, bool has_op_tag) {
  const u64 count = connector.count;
  const u32 depth = connector.depth, slot_bytes = connector.slot_lines * LINE_BYTES;
  const bool sends = connector.end != End::Receiver, flagged = has_flags<Format>(connector);
  // LL flags have 32 bits, and short messages leave old flags behind. Each slot is therefore rewritten
  // with a past flag every 2^20 messages, the last time just before the flags wrap. The receiver
  // acquires that, since it might otherwise still see what was there before.
  const bool rewritten = Format::PAYLOAD == Ll::PAYLOAD && flagged && (u32(count + 1) + depth) % (1 << 20) < depth;
  if (sends || !flagged || rewritten) {
    // A barrier of a zero-copy plan may have been taken back since it was seen.
    if (!sends && task.trade & ZERO_COPY) connector.seen = count;
    const u64 needed = count + 1 - (sends ? depth : 0);
    for (Spin spin; i64(connector.seen - needed) < 0; connector.seen = load_acquire(connector.poll)) {
      if (spin.is_aborted(task)) return 0;
    }
  }
  const u64 slot = connector.slots + (u32(count) & (depth - 1)) * slot_bytes;
  connector.count = count + 1;
  if (sends && rewritten) {
#pragma unroll 1
    for (u32 at = 0; at < slot_bytes; at += sizeof(Vector)) store_slot(true, slot + at, {count << 32, count << 32});
    store_release(connector.post, count + 1);
  }
  if (has_op_tag && task.op_tag != 0) {
    if (sends) post_note(slot, count, task.op_tag);
    else if (!await_op_tag(task, slot, count)) return 0;
  }
  return slot + LINE_BYTES;
}

// Follows every access to the slot of the message with this `count`, which has `bytes` of data from the slice at `offset`.
template <class Format>
DEVICE void release_slot(const Connector& connector, const Task& task, u64 count, u32 bytes, u64 offset) {
  // A credit needs no fence: every load from the slot has returned, since its value was used.
  if (connector.end == End::Receiver) return store_relaxed(connector.post, count);
  if (has_flags<Format>(connector)) return;
  const u64 length = connector.post + sizeof(u64) * (1 + (u32(count - 1) & (connector.depth - 1)));
  if (connector.end >= End::SenderToProxy) store_relaxed(length, LINE_BYTES + bytes);
  if (connector.end == End::SenderToCollNet) {
    // It is a `SliceLabel`.
    const u32 is_last = offset + task.slice >= task.span;
    store_relaxed(length + sizeof(u64) * connector.depth, task.op_tag >> 32 << 32 | u32(task.channels) << 16 | is_last << 8 | task.element);
  }
  release_fence();
  store_relaxed(connector.post, count);
}

// The flags of an all-pairs kernel, which hold the call's whole op tag at no cost in bytes or in trips.
//
// Each half of a message's two flags has the low 16 bits of its number, below a quarter of the op tag. Only the number says
// whether a message has arrived. So few bits are enough, since what a slot holds is at most as many messages old as its link has slots.
#pragma once

#include "note.cuh"

constexpr u32 NUMBER_BITS = 0xffff;
constexpr u64 OP_TAG_BITS = 0xffff0000ffff0000;

DEVICE Vector stamp(u64 op_tag, u64 number) {
  const u64 numbers = Ll::flags(number).low & ~OP_TAG_BITS;
  return {(op_tag & OP_TAG_BITS) | numbers, (op_tag << 16 & OP_TAG_BITS) | numbers};
}

// Whether both halves of a flag are of that message.
DEVICE bool has_number(u64 flag, u64 number) { return ((flag ^ Ll::flags(number).low) & ~OP_TAG_BITS) == 0; }

// The slow look at a warp's slots. Each thread that `watches` has the address of one's last vector, and checks the
// op tag if the message is there. Unless the warp `has_all` messages, it also looks for an abort. Returns false if aborted.
template <class Format>
OUT_OF_LINE bool check_stamps(const Task& task, bool watches, u64 last_vector, u64 number, bool has_all) {
  Vector first{}, second{};
  load_slot(watches, last_vector - UNIT_BYTES / 2, first);
  load_slot(watches, last_vector, second);
  const u64 low = Format::flag(first), high = Format::flag(second);
  const bool has_arrived = watches && has_number(low, number) && has_number(high, number);
  if (!warp_any(has_arrived && is_another_call(task, (low & OP_TAG_BITS) | (high & OP_TAG_BITS) >> 16))) {
    return has_all || !gives_up<true>(task);
  }
  // A wait that some threads could leave early would make the assembler add a slow twin to each shuffle in the kernel.
  await_abort<true>(task);
  return false;
}

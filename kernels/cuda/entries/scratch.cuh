// Where the operands of an NVLS plan lie. They take the place of a peer's buffers, on the program's first two links.
//
// In a zero-copy plan those are the multicast addresses of the input and of the output, which the offers have given. Otherwise they
// are the channel's scratch, by its own address and by its multicast one.
#pragma once

#include "team.cuh"

// In place of a `Location`'s flag.
constexpr u64 IS_SCRATCH = 1, IS_MULTICAST = 2;

DEVICE void find_scratch(const Team& team, const Offers& scratch, u32 channel) {
  team.each(2, [&](u32 link) { team.links[link].mapped = (link == 0 ? scratch.input : scratch.output).base + channel * scratch.input.pitch; });
  team.sync_any(false);
}

// `location` is where a peer's buffer would have the chunk.
DEVICE void locate_multicast(const Task& task, const Link& link, u32 chunk, Location& location) {
  const bool is_scratch = !(task.trade & ZERO_COPY);
  if (is_scratch) location.address = link.mapped + chunk * task.slice;
  location.flag = is_scratch && link.end == End::Receiver ? IS_SCRATCH : IS_MULTICAST;
}

// Runs a ring's all-reduce as straight-line code. crates/exec/src/ring.rs says which plans those are.
//
// Its channels are those of the all-pairs kernel, and in each hop a rank trades a message with both neighbours. Among an even number of ranks
// the way backwards is a hop shorter, and there a message only keeps the ranks in step. The call's `rank` is its place in the ring.
#pragma once

#include "all_pairs.cuh"

template <class Element, bool ALIGNED, class Channel>
DEVICE bool run_ring_slice(Channel& channel, u64 offset) {
  using Data = typename Channel::Hop::Data;
  const Task& task = channel.task;
  const u32 ranks = channel.call.ranks, place = channel.call.rank, reach[2] = {ranks / 2, (ranks - 1) / 2};
  // The chunk whose owner is so many hops behind this rank, or in the second way ahead of it.
  const auto chunk = [&](u64 buffer, u32 way, u32 hops) {
    const u32 sum = way == 0 ? place + ranks - hops : place + hops, index = sum < ranks ? sum : sum - ranks;
    const int bytes = hops <= reach[way] ? slice_bytes(task, index, offset, Channel::SLICE) : 0;
    return Buffer<ALIGNED>{buffer + index * task.stride + offset, {channel.thread, 0, bytes}};
  };
  // Operand 1 is the message to or from the rank behind, and operand 2 that of the rank ahead.
  typename Channel::Hop hop;
  const auto send = [&] { channel.count++, hop.store(channel.links(true)); };
  const auto receive = [&] { return channel.receive(hop, task.span > channel.round_bytes()); };

  // On the way to its owner a chunk comes from the rank farther off, whose message is its plain input if it is the last.
#pragma unroll 1
  for (u32 hops = reach[0];; hops--) {
    Data own[2] = {};
    chunk(task.input, 0, hops).load(own[0]);
    if (hops > 0) chunk(task.input, 1, hops).load(own[1]);
    if (hops == reach[0] ? !channel.load_connectors() : !receive()) return false;
#pragma unroll
    for (u32 way = 0; way < 2; way++) {
      if (hops >= reach[way] || (hops == 0 && way == 1)) continue;
      Reduction<Element, Data> reduction(task);
      reduction.take([&](u32 v, auto take) {
        take(hop.at[2 - way].payload(v), hops + 1 < reach[way]);
        if (way == 0 && hops == 0) take(hop.at[1].payload(v), 1 < reach[1]);
        take(own[way].payload(v), false);
      });
      reduction.store(own[way], hops == 0);
    }
    hop.at[1] = own[0], hop.at[2] = hops == 0 ? own[0] : own[1];
    send();
    if (hops == 0) break;
  }
  if (offset + channel.round_bytes() >= task.span) admit_successor();
  chunk(task.output, 0, 0).store(hop.at[1]);
#pragma unroll 1
  for (u32 hops = 1; hops <= reach[0]; hops++) {
    if (!receive()) return false;
    hop.at[0] = hop.at[1], hop.at[1] = hop.at[2], hop.at[2] = hop.at[0];
    if (hops < reach[0]) send();
    chunk(task.output, 0, hops).store(hop.at[2]);
    chunk(task.output, 1, hops).store(hop.at[1]);
  }
  return true;
}

template <class Element>
DEVICE void run_ring(const AllPairs& call) {
  if constexpr (REDUCES<Element>) {
    if (grid_warp() >= call.task.channels) return;
    count_task(call.task, grid_warp(), warp_thread());
    const auto run = [](auto it) { it.run([&](auto aligned, u64 offset) { return run_ring_slice<Element, aligned.value>(it, offset); }); };
    if (call.task.protocol == Protocol::Ll) run(Channel<Ll, 1, 3, true>{call, true, grid_warp(), 0});
    else run(Channel<Ll128, RING_UNITS, 3, true>{call, true, grid_warp(), 0});
  }
}

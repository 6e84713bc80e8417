// Runs an exchange in frames or with shifts. A `Mover` has the lane as its `base`, and reads and writes a `TILE` of each chunk.
#pragma once

#include "exchange.cuh"

template <class Element, class Mover>
DEVICE void run_rounds(Mover mover) {
  auto& lane = mover.base;
  const u64 end = lane.exchange.task.span, round = u64(lane.exchange.task.lanes) * Mover::TILE;
  await_predecessor();
  if (warp_any(is_done_already(lane.exchange.task))) return;
  lane.load_ports();
  // The votes tell the assembler that the warp stays together.
#pragma unroll 1
  for (u64 offset = u64(lane.lane) * Mover::TILE; warp_any(offset < end); offset += round) {
    typename Mover::Tiles tiles = {};
    mover.read(tiles, offset);
    if (warp_any(lane.count == BROKEN) || !lane.template trade<Element>(tiles, end > round, offset + round >= end)) {
      return lane.store_count(false);
    }
    mover.write(tiles, offset);
  }
  lane.store_count(true);
}

template <template <class Element, class Base> class Mover, class Element, bool LONE = true>
DEVICE void run_with(const Exchange& exchange) {
  // Read from one thread, it is known to be the same for all.
  const u32 lane = warp_read((block_index() * block_threads() + thread_index()) / WARP_THREADS, 0);
  if (lane >= exchange.task.lanes) return;
  count_task(exchange.task, lane, warp_thread());
  with_lane<LONE>(exchange, lane, [](auto base) { run_rounds<Element>(Mover<Element, decltype(base)>{base}); });
}

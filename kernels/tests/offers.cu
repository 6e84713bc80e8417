// The two halves of the trade of offers, each alone, for ptx.rs.

#include "../cuda/entries/offers.cuh"

template <u8 TRADE>
DEVICE void trade(const Launch& launch) {
  Task task = *reinterpret_cast<const Task*>(launch.image);
  task.trade = TRADE | ZERO_COPY;
  const Team team{0, WARP_THREADS, thread_index(), reinterpret_cast<Link*>(block_memory()), nullptr};
  trade_offers(task, team, Program{launch.image + task.program}, *reinterpret_cast<const Offers*>(launch.image + task.offers), 0);
}

KERNEL(announce, Launch, launch) { trade<ANNOUNCES>(launch); }
KERNEL(hear, Launch, launch) { trade<HEARS>(launch); }

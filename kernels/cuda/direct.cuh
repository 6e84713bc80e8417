// Runs an exchange with no copy, on buffers that every rank has mapped: in windows, or under leases.
//
// Each block is a lane. It opens by trading notes with the same block of each peer: the label, and where the buffers
// lie. Unless they agree, it leaves the call to the next launch. Otherwise it reads this rank's chunk from every input,
// writes the result where it belongs, and closes with a barrier.
//
// Nobody writes a peer's leased buffer. So there an all-reduce has a second pass, which fetches the peers' results.
#pragma once

#include "batch.cuh"
#include "elements.cuh"
#include "handshake.cuh"

// Moves the tile at `offset`. A warp has as many loads in flight whatever the number of ranks.
// A fold goes to the first `targets` places, and a copy to that of its rank.
template <class Element, u32 RANKS, bool RAGGED>
DEVICE void move_tile(const Exchange& exchange, const Places& places, u32 targets, u64 offset) {
  constexpr u32 UNITS = EXCHANGE_RANKS / RANKS;
  using Data = Batch<Simple, UNITS>;
  const Task& task = exchange.task;
  const auto exists = [&](u32 rank) { return (!RAGGED && rank <= RANKS / 2) || rank < exchange.ranks; };
  const auto span = [&](u32 rank) {
    const bool moves = exists(rank) && (FOLDS<Element> || places.to[rank] != places.from[rank]);
    const int bytes = tile_bytes(task, FOLDS<Element> ? exchange.rank : rank, offset, UNITS * UNIT_BYTES);
    return Span{warp_thread(), 0, moves ? bytes : 0};
  };
  Data tiles[RANKS] = {};
#pragma unroll
  for (u32 rank = 0; rank < RANKS; rank++) tiles[rank].template read_buffer<RAGGED>(places.from[rank] + offset, span(rank));
  if constexpr (FOLDS<Element>) {
    fold_ranks<Element, RANKS>(task, tiles[0], exists, [&](u32 rank, u32 v) { return tiles[rank].payload(v); });
#pragma unroll 1
    for (u32 rank = 0; rank < targets; rank++) tiles[0].template write_buffer<RAGGED>(places.to[rank] + offset, span(0));
  } else {
#pragma unroll
    for (u32 rank = 0; rank < RANKS; rank++) tiles[rank].template write_buffer<RAGGED>(places.to[rank] + offset, span(rank));
  }
}

// Neighbouring tiles go to different blocks, so that a short call spreads over the multiprocessors.
template <class Element>
DEVICE void move_tiles(const Exchange& exchange, const Places& places, u32 targets) {
  const Task& task = exchange.task;
  const u64 first = u64(thread_index() / WARP_THREADS * task.lanes + block_index()) * task.tile;
#pragma unroll 1
  for (u64 offset = first; offset < task.span; offset += u64(block_threads() / WARP_THREADS) * task.lanes * task.tile) {
    if (offset + task.tile > task.plain) {
#pragma unroll 1
      for (u64 at = offset; at < offset + task.tile; at += UNIT_BYTES) move_tile<Element, 8, true>(exchange, places, targets, at);
    } else {
      with_ranks(exchange, [&](auto ranks) { move_tile<Element, ranks.value, false>(exchange, places, targets, offset); });
    }
  }
  block_sync();
}

// Returns false if aborted.
template <class Element>
DEVICE bool move_all(const Direct& direct, const Places (&places)[2]) {
  const Exchange& exchange = direct.exchange;
  const bool fetches = FOLDS<Element> && direct.output.word & LEASED;
  move_tiles<Element>(exchange, places[0], exchange.collects && !fetches ? exchange.ranks : 1);
  if (!fetches) return true;
  bool stopped = false;
  if (thread_index() < WARP_THREADS) {
    Handshake handshake(direct);
    handshake.release(Handshake::FOLDED);
    stopped = !handshake.await_peers(Handshake::FOLDED);
  }
  if (barrier_any(0, block_threads(), stopped)) return false;
  move_tiles<Bytes>(exchange, places[1], 0);
  return true;
}

// Ranks that take turns on a GPU launch it once for each phase.
template <class Element>
DEVICE void run_direct(const Direct& direct) {
  const Exchange& exchange = direct.exchange;
  const Task& task = exchange.task;
  auto& places = *reinterpret_cast<Places(*)[2]>(block_memory());
  const bool shakes = thread_index() < WARP_THREADS;
  count_task(task, block_index(), thread_index());
  // With nothing to offer it waits for no peer.
  if (direct.input.word == 0) admit_successor();
  await_predecessor();
  if (block_index() >= task.lanes) return;

  bool agreed = false;
  if (shakes) {
    Handshake handshake(direct);
    const u64 own = handshake.own_note();
    if (handshake.count != BROKEN && exchange.phases & ANNOUNCES) handshake.announce(own);
    if (handshake.count != BROKEN && exchange.phases != ANNOUNCES) agreed = handshake.agree(own, places);
  }
  agreed = barrier_any(0, block_threads(), agreed);
  if (agreed && exchange.phases & MOVES) agreed = move_all<Element>(direct, places);
  admit_successor();
  if (!shakes) return;

  Handshake handshake(direct);
  const u64 calls = load_own<Verdict>(task.ledger).calls;
  if (agreed && exchange.phases & MOVES) handshake.release(Handshake::DONE);
  if (!(exchange.phases & CLOSES)) return;
  if (agreed) handshake.await_peers(Handshake::DONE);
  warp_sync();
  if (thread_index() != 0) return;
  if (handshake.count != BROKEN) store_own(home(task, block_index(), 0), handshake.count + 1);
  if (block_index() == 0) store_own(task.ledger, Verdict{agreed, calls + agreed});
}

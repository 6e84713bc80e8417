// Runs an exchange with no copy, on buffers that every rank has mapped: in windows, or under leases.
//
// Each block is a lane. It opens by trading notes with the same block of each peer: the label, and where the buffers
// lie. Unless they agree, it leaves the call to the next launch. Otherwise it reads this rank's chunk from every input,
// writes the result where it belongs, and closes with a barrier.
//
// Nobody writes a peer's leased buffer. So there an all-reduce has a second pass, which fetches the peers' results.
#pragma once

#include "elements.cuh"
#include "handshake.cuh"
#include "shifts.cuh"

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

// Likewise for one unit of chunks at any address. It is counted from the vector in which its source starts, so only stores shift.
// The sources of a fold start alike, and it has one target.
template <class Element>
DEVICE void move_skewed_unit(const Exchange& exchange, const Places& places, u64 offset) {
  const u32 thread = warp_thread();
  const int left = lesser(exchange.task.span - offset, UNIT_BYTES);
  const auto exists = [&](u32 rank) { return rank < exchange.ranks; };
  const auto moves = [&](u32 rank) { return exists(rank) && (FOLDS<Element> || places.to[rank] != places.from[rank]); };
  const auto lead = [&](u32 rank) { return int(places.from[rank] % 16); };
  const auto bytes = [&](u32 rank) { return moves(rank) ? lesser<int>(left + lead(rank), UNIT_BYTES) : 0; };
  Batch<Simple, 1> units[EXCHANGE_RANKS] = {};
  const auto read = [&](auto ragged) {
#pragma unroll
    for (u32 rank = 0; rank < EXCHANGE_RANKS; rank++) {
      const int taken = ragged.value ? bytes(rank) : moves(rank) * UNIT_BYTES;
      units[rank].template read_buffer<ragged.value>(places.from[rank] / 16 * 16 + offset, {thread, 0, taken});
    }
  };
  if (left == UNIT_BYTES) read(std::false_type());
  else read(std::true_type());
  if constexpr (FOLDS<Element>) {
    fold_ranks<Element, EXCHANGE_RANKS>(exchange.task, units[0], exists, [&](u32 rank, u32 v) { return units[rank].payload(v); });
  }
#pragma unroll
  for (u32 rank = 0; rank < (FOLDS<Element> ? 1 : EXCHANGE_RANKS); rank++) {
    if (!exists(rank)) break;
    write_shifted(units[rank], places.to[rank] - lead(rank) + offset, offset == 0 ? lead(rank) : 0, bytes(rank), thread);
  }
}

// Deals the pieces of `bytes` from `start` to `end` to the warps. Neighbours go to different blocks, so that a short call spreads
// over the multiprocessors.
template <class Move>
DEVICE void each_piece(const Task& task, u64 start, u64 end, u32 bytes, bool from_last_warp, Move move) {
  const u32 warps = block_threads() / WARP_THREADS * task.lanes;
  const u32 warp = thread_index() / WARP_THREADS * task.lanes + block_index();
#pragma unroll 1
  for (u64 offset = start + u64(from_last_warp ? warps - 1 - warp : warp) * bytes; offset < end; offset += u64(warps) * bytes) {
    move(offset);
  }
}

template <class Element>
DEVICE void move_tiles(const Exchange& exchange, const Places& places, u32 targets) {
  const Task& task = exchange.task;
  // A tile's size is a power of two.
  const u64 plain = task.plain & -u64(task.tile), ragged = plain < task.span ? plain : task.span;
  // The last warps have the fewest other tiles.
  each_piece(task, ragged, task.span, UNIT_BYTES, true,
             [&](u64 offset) { move_tile<Element, 8, true>(exchange, places, targets, offset); });
  each_piece(task, 0, ragged, task.tile, false, [&](u64 offset) {
    with_ranks(exchange, [&](auto ranks) { move_tile<Element, ranks.value, false>(exchange, places, targets, offset); });
  });
  block_sync();
}

// Returns false if aborted.
template <class Element>
DEVICE bool move_all(const Direct& direct, const Places (&places)[2]) {
  const Exchange& exchange = direct.exchange;
  if (exchange.skews) {
    each_piece(exchange.task, 0, exchange.task.span + sizeof(Vector) - 1, UNIT_BYTES, false,
               [&](u64 offset) { move_skewed_unit<Element>(exchange, places[0], offset); });
    block_sync();
    return true;
  }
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
  auto& places = *reinterpret_cast<Places(*)[2]>(block_memory() + BLOCK_THREADS / WARP_THREADS * SKEW_BYTES);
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

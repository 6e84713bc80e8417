// How the blocks of a direct kernel move chunks between the places that they have agreed on.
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

// Copies chunks that lie whole words away from their targets. A store that fills part of a sector is slow, so each unit is
// counted from the target's first whole sector. The first and last bytes go by themselves, and some are copied twice.
DEVICE void copy_by_words(const Exchange& exchange, const Places& places) {
  const Task& task = exchange.task;
  const u64 body = (task.span - lesser(task.span, SECTOR_BYTES)) / UNIT_BYTES * UNIT_BYTES;
  each_piece(task, body, task.span + UNIT_BYTES, UNIT_BYTES, true,
             [&](u64 offset) { move_tile<Bytes, 8, true>(exchange, places, 0, offset < task.span ? offset : 0); });
  each_piece(task, 0, body, UNIT_BYTES, false, [&](u64 offset) {
    const auto start = [&](u32 rank) { return offset + -places.to[rank] % SECTOR_BYTES; };
    const auto span = [&](u32 rank) {
      const bool moves = rank < exchange.ranks && places.to[rank] != places.from[rank];
      return Span{warp_thread() % WARP_THREADS, 0, moves ? int(UNIT_BYTES) : 0};
    };
    Batch<Simple, 1> units[EXCHANGE_RANKS] = {};
#pragma unroll
    for (u32 i = 0; i < EXCHANGE_RANKS; i++) units[i].read_by<Grain::Words>(places.from[i] + start(i), span(i));
#pragma unroll
    for (u32 i = 0; i < EXCHANGE_RANKS; i++) units[i].write_by<Grain::Vectors>(places.to[i] + start(i), span(i));
  });
}

template <class Element>
DEVICE void move_skewed_chunks(const Exchange& exchange, const Places& places) {
  const u32 rank = warp_thread() % exchange.ranks;
  if (!FOLDS<Element> && !warp_any((places.from[rank] - places.to[rank]) % 4 != 0)) {
    copy_by_words(exchange, places);
  } else {
    each_piece(exchange.task, 0, exchange.task.span + sizeof(Vector) - 1, UNIT_BYTES, false,
               [&](u64 offset) { move_skewed_unit<Element>(exchange, places, offset); });
  }
  block_sync();
}

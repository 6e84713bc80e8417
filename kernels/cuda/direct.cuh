// Runs an exchange with no copy, on buffers in windows that every rank has mapped.
//
// Each block is a lane. It opens by trading notes with the same block of each peer: the label, and where the buffers
// lie. Unless all ranks name the same windows, it leaves the call to the next launch. Otherwise it reads this rank's
// chunk from every input, writes the result where it belongs, and closes with a barrier.
#pragma once

#include "batch.cuh"
#include "elements.cuh"
#include "link.cuh"

// For each rank, where this one reads and writes. It lies in shared memory.
struct Places {
  u64 from[EXCHANGE_RANKS], to[EXCHANGE_RANKS];
};

// What a block's first warp does. It has four threads for each rank: one for each note, and one for the barrier.
struct Handshake {
  enum Part { LABEL, INPUT, OUTPUT, CLOSING };

  const Direct& direct;
  const Task& task;
  u32 rank, part;
  bool has_peer;
  u64 count, poll, post;

  DEVICE explicit Handshake(const Direct& direct)
      : direct(direct), task(direct.exchange.task), rank(warp_thread() / 4), part(warp_thread() % 4) {
    has_peer = rank < direct.exchange.ranks && rank != direct.exchange.rank;
    const u64 ports = home(task, block_index(), has_peer ? 2 * rank : 0);
    count = load_own<u64>(home(task, block_index(), 0));
    const u64 place = (count % 2 * 4 + part) * sizeof(Vector);
    poll = load_own<u64>(ports + offsetof(Port, poll)) + place;
    post = load_own<u64>(ports + sizeof(Port) + offsetof(Port, post)) + place;
  }

  DEVICE const Offer& offer() const { return part == INPUT ? direct.input : direct.output; }
  DEVICE u64 own_note() const { return part == LABEL ? task.label : offer().word; }

  // The kernels before this one have ended, so the buffers need no release.
  DEVICE void announce() const {
    if (has_peer && part != CLOSING) post_note(post, count, own_note());
    warp_sync();
  }

  // Says whether all ranks have named the same windows.
  DEVICE bool agree(Places& places) {
    const Exchange& exchange = direct.exchange;
    u64 note = own_note();
    if (warp_any(has_peer && part != CLOSING &&
                 !(await_note(task, poll, count, note) && (part != LABEL || check_label(task, note))))) {
      count = BROKEN;
      return false;
    }
    if (has_peer) load_acquire(poll);
    const u64 theirs = offer().base + rank * offer().pitch + note % (1ull << OFFSET_BITS), chunk = exchange.rank * task.stride;
    if (part == INPUT) places.from[rank] = (has_peer ? theirs : task.input) + (exchange.deals ? chunk : 0);
    if (part == OUTPUT && offer().base == 0) places.to[rank] = task.output + (exchange.collects ? rank * task.stride : 0);
    if (part == OUTPUT && offer().base != 0) places.to[rank] = (has_peer ? theirs : task.output) + chunk;
    return !warp_any((part == INPUT || part == OUTPUT) && (note == 0 || (note ^ own_note()) >> OFFSET_BITS != 0));
  }

  // Follows the block's barrier.
  DEVICE void release() const {
    if (has_peer && part == CLOSING) store_release(post, count);
  }

  // A rank that gives up takes its word back, since its user may then overwrite what a slower peer still reads.
  DEVICE void await_peers() {
    const bool works = has_peer && part == CLOSING;
    for (Patience patience; warp_any(works && load_acquire(poll) != count);) {
      if (!warp_any(patience.exhausted(task))) continue;
      if (works) store_release(post, 0);
      count = BROKEN;
      return;
    }
  }
};

// Moves the tile at `offset`. A warp has as many loads in flight whatever the number of ranks.
template <class Element, u32 RANKS, bool RAGGED>
DEVICE void move_tile(const Exchange& exchange, const Places& places, u64 offset) {
  constexpr u32 UNITS = EXCHANGE_RANKS / RANKS;
  using Data = Batch<Simple, UNITS>;
  const Task& task = exchange.task;
  const int bytes = tile_bytes(task, exchange.rank, offset, UNITS * UNIT_BYTES);
  const auto span = [&](bool wanted) { return Span{warp_thread(), 0, wanted ? bytes : 0}; };
  const auto exists = [&](u32 rank) { return (!RAGGED && rank <= RANKS / 2) || rank < exchange.ranks; };
  Data tiles[RANKS] = {};
#pragma unroll
  for (u32 rank = 0; rank < RANKS; rank++) {
    tiles[rank].template read_buffer<RAGGED>(places.from[rank] + offset, span(exists(rank)));
  }
  if constexpr (FOLDS<Element>) {
    fold_ranks<Element, RANKS>(task, tiles[0], exists, [&](u32 rank, u32 v) { return tiles[rank].payload(v); });
#pragma unroll 1
    for (u32 rank = 0; rank < (exchange.collects ? exchange.ranks : 1); rank++) {
      tiles[0].template write_buffer<RAGGED>(places.to[rank] + offset, span(true));
    }
  } else {
#pragma unroll
    for (u32 rank = 0; rank < RANKS; rank++) {
      const bool moves = exists(rank) && places.to[rank] != places.from[rank];
      tiles[rank].template write_buffer<RAGGED>(places.to[rank] + offset, span(moves));
    }
  }
}

// Neighbouring tiles go to different blocks, so that a short call spreads over the multiprocessors.
template <class Element>
DEVICE void move_tiles(const Exchange& exchange, const Places& places) {
  const Task& task = exchange.task;
  const u64 first = u64(thread_index() / WARP_THREADS * task.lanes + block_index()) * task.tile;
#pragma unroll 1
  for (u64 offset = first; offset < task.span; offset += u64(block_threads() / WARP_THREADS) * task.lanes * task.tile) {
    if (offset + task.tile > task.plain) {
#pragma unroll 1
      for (u64 at = offset; at < offset + task.tile; at += UNIT_BYTES) move_tile<Element, 8, true>(exchange, places, at);
    } else if (exchange.ranks == 2) {
      move_tile<Element, 2, false>(exchange, places, offset);
    } else if (exchange.ranks <= 4) {
      move_tile<Element, 4, false>(exchange, places, offset);
    } else {
      move_tile<Element, 8, false>(exchange, places, offset);
    }
  }
}

// Ranks that take turns on a GPU launch it once for each phase.
template <class Element>
DEVICE void run_direct(const Direct& direct) {
  const Exchange& exchange = direct.exchange;
  const Task& task = exchange.task;
  Places& places = *reinterpret_cast<Places*>(block_memory());
  const bool shakes = thread_index() < WARP_THREADS;
  await_predecessor();
  if (block_index() >= task.lanes) return;

  bool agreed = false;
  if (shakes) {
    Handshake handshake(direct);
    if (handshake.count != BROKEN && exchange.phases & ANNOUNCES) handshake.announce();
    if (handshake.count != BROKEN && exchange.phases != ANNOUNCES) agreed = handshake.agree(places);
    if (handshake.count == BROKEN && thread_index() == 0) store_own(home(task, block_index(), 0), BROKEN);
  }
  agreed = barrier_any(0, block_threads(), agreed);
  if (agreed && exchange.phases & MOVES) {
    move_tiles<Element>(exchange, places);
    block_sync();
  }
  admit_successor();
  if (!shakes) return;

  Handshake handshake(direct);
  if (agreed && exchange.phases & MOVES) handshake.release();
  if (!(exchange.phases & CLOSES)) return;
  if (agreed) handshake.await_peers();
  warp_sync();
  if (thread_index() != 0) return;
  store_own(home(task, block_index(), 0), handshake.count + (handshake.count != BROKEN));
  if (block_index() == 0) store_own(task.verdict, u64(agreed));
}

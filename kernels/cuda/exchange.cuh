// Runs an exchange (crates/plan/src/algorithms/exchange.rs) as straight-line code.
//
// Each warp is a lane, and needs no barrier and no shared memory. All links of a lane carry the same
// number of messages, so the lane keeps one count, in its first port. A link has two slots and no
// credits: a peer sends message `m + 1` only after it has read message `m`, whose slot is then free.
// Every message fills its slot, so no flag in a slot is ever more than two messages old.
#pragma once

#include "batch.cuh"
#include "elements.cuh"
#include "link.cuh"

// A warp with a tile for each of up to `RANKS` ranks.
template <class Wire, u32 UNITS, u32 RANKS>
struct Lane {
  using Data = Batch<Wire, UNITS>;
  static constexpr int TILE = UNITS * Wire::PAYLOAD;

  const Exchange& exchange;
  u32 lane, thread;
  u64 count;
  u64 slots;  // Thread `p` holds the slots of port `p`.
  Data data[RANKS];

  // Calls `visit(rank)` for each rank, unrolled so that `data` stays in registers.
  template <class Visit>
  DEVICE void each_rank(Visit visit) const {
#pragma unroll
    for (u32 rank = 0; rank < RANKS; rank++) {
      if (rank <= RANKS / 2 || rank < exchange.ranks) visit(rank);
    }
  }

  DEVICE void spread_first() {
#pragma unroll
    for (u32 rank = 1; rank < RANKS; rank++) data[rank] = data[0];
  }

  // Calls `visit(data, address, span)` for the tile of each rank's chunk, or of the buffer's only one.
  template <class Visit>
  DEVICE void each_chunk(u64 buffer, bool chunked, u64 offset, Visit visit) {
    const Task& task = exchange.task;
    const auto chunk = [&](u32 index) {
      visit(data[index], buffer + index * task.stride + offset, Span{thread, 0, tile_bytes(task, index, offset)});
    };
    chunk(0);
    if (!chunked) return;
    each_rank([&](u32 rank) {
      if (rank > 0) chunk(rank);
    });
  }

  template <bool RAGGED>
  DEVICE void read_input(u64 offset) {
    each_chunk(exchange.task.input, exchange.deals, offset,
               [](Data& tile, u64 address, Span span) { tile.template read_buffer<RAGGED>(address, span); });
  }

  template <bool RAGGED>
  DEVICE void write_output(u64 offset) {
    each_chunk(exchange.task.output, exchange.collects, offset,
               [](Data& tile, u64 address, Span span) { tile.template write_buffer<RAGGED>(address, span); });
  }

  // Sends each peer its tile, and puts the tile from that peer in its place. Returns false if aborted.
  DEVICE bool trade() {
    const Span whole{thread % WARP_THREADS, 0, TILE};
    const u64 flag = ++count;
    const u64 current = slots + (flag & 1) * UNITS * UNIT_BYTES;
    const auto slot = [&](u32 port) { return End{warp_read(current, port), flag}; };
    each_rank([&](u32 rank) {
      if (rank != exchange.rank) data[rank].write_slot(slot(2 * rank + 1), whole);
    });

    u32 awaited = ((1 << exchange.ranks) - 1) ^ 1 << exchange.rank;
    for (Patience patience; awaited != 0;) {
#pragma unroll
      for (u32 rank = 0; rank < RANKS; rank++) {
        if (awaited >> rank & 1) data[rank].read_slot(slot(2 * rank), whole);
      }
#pragma unroll
      for (u32 rank = 0; rank < RANKS; rank++) {
        if (!(awaited >> rank & 1) || warp_any(!data[rank].arrived({0, flag}, whole))) continue;
        data[rank].decode(whole);
        awaited ^= 1 << rank;
      }
      if (warp_any(patience.exhausted(exchange.task))) return false;
    }
    return true;
  }

  // Leaves the fold of all tiles in the first.
  template <class Element>
  DEVICE void fold() {
    const Task& task = exchange.task;
    with_operator<Element>(task, [&](auto function) {
#pragma unroll
      for (u32 v = 0; v < Data::VECTORS; v++) {
        Values<Element> total;
        total.start(task);
        each_rank([&](u32 rank) { total.take(data[rank].payload(v), Element::weight(task), function); });
        data[0].payload(v) = total.result(task, Action::Finish);
      }
    });
  }

  // Returns false if the lane is broken.
  template <class Element>
  DEVICE bool run_tile(u64 offset, bool first_tile) {
    const Task& task = exchange.task;
    const bool ragged = offset + TILE > task.plain;
    ragged ? read_input<true>(offset) : read_input<false>(offset);
    // Here, these loads are in flight together with those of the input.
    if (first_tile) {
      count = load_own<u64>(home(task, lane, 0));
      slots = load_own<u64>(home(task, lane, thread < task.port_pitch ? thread : 0) + offsetof(Port, slots));
    }
    if (count == BROKEN) return false;
#pragma unroll 1
    for (bool first_hop = true;; first_hop = false) {
      if (!first_hop || !exchange.deals) spread_first();
      if (!trade()) return false;
      if (!FOLDS<Element> || !first_hop) break;
      if constexpr (FOLDS<Element>) fold<Element>();
      if (!exchange.collects) break;
    }
    ragged ? write_output<true>(offset) : write_output<false>(offset);
    return true;
  }

  template <class Element>
  DEVICE void run() {
    const Task& task = exchange.task;
    const u64 first = u64(lane) * TILE;
    u64 offset = first;
    bool running;
#pragma unroll 1
    do {
      running = run_tile<Element>(offset, offset == first);
      offset += u64(task.lanes) * TILE;
    } while (running && offset < task.stride);
    if (thread == 0) store_own(home(task, lane, 0), running ? count : BROKEN);
  }
};

template <class Element, u32 RANKS>
DEVICE void run_exchange_lane(const Exchange& exchange, u32 lane) {
  if (exchange.task.protocol == Protocol::Ll) {
    Lane<Ll, 1, RANKS>{exchange, lane, warp_thread(), 0, 0, {}}.template run<Element>();
  } else {
    Lane<Ll128, EXCHANGE_RANKS / RANKS, RANKS>{exchange, lane, warp_thread(), 0, 0, {}}.template run<Element>();
  }
}

template <class Element>
DEVICE void run_exchange(const Exchange& exchange) {
  const u32 lane = (block_index() * block_threads() + thread_index()) / WARP_THREADS;
  if (lane >= exchange.task.lanes) return;
  if (exchange.ranks == 2) run_exchange_lane<Element, 2>(exchange, lane);
  else if (exchange.ranks <= 4) run_exchange_lane<Element, 4>(exchange, lane);
  else run_exchange_lane<Element, 8>(exchange, lane);
}

// Runs an exchange (crates/plan/src/algorithms/exchange.rs) as straight-line code.
//
// Each warp is a lane, and needs no barrier and no shared memory. All links of a lane carry the same
// number of messages, so the lane keeps one count, in its first port. A link has two slots and no
// credits: a peer sends message `m + 1` only after it has read message `m`, whose slot is then free.
// Every message fills its slot, so no flag in a slot is ever more than two messages old.
// The call's label travels apart from the data, so that it costs no time.
#pragma once

#include "batch.cuh"
#include "elements.cuh"
#include "link.cuh"

DEVICE Vector choose(bool first, Vector a, Vector b) { return {first ? a.low : b.low, first ? a.high : b.high}; }

// A warp that serves up to `RANKS` ranks. Its runs of loads and stores have no branch, since the compiler
// would make each access wait for the one before.
template <class Wire, u32 UNITS, u32 RANKS>
struct Lane {
  using Data = Batch<Wire, UNITS>;
  // This rank's tile, and then those of its peers in rank order.
  using Tiles = Data[RANKS];
  static constexpr int TILE = UNITS * Wire::PAYLOAD, SLOT = UNITS * UNIT_BYTES;

  const Exchange& exchange;
  bool ends_kernel;
  u32 lane, thread;
  u64 count;
  u64 slots;  // Threads `2 * i` and `2 * i + 1` hold the slots from and to the peer of tile `i + 1`.

  DEVICE bool exists(u32 tile) const { return tile <= RANKS / 2 || tile < exchange.ranks; }
  DEVICE u32 rank_of(u32 tile) const { return tile == 0 ? exchange.rank : tile - (tile <= exchange.rank); }

  // Calls `visit(data, address, span)` for the tile of each rank's chunk, or of the buffer's only one.
  template <class Visit>
  DEVICE void each_chunk(Tiles& tiles, u64 buffer, bool chunked, u64 offset, Visit visit) const {
    const Task& task = exchange.task;
    const auto at = [&](u32 tile, u32 chunk) {
      visit(tiles[tile], buffer + chunk * task.stride + offset, Span{thread, 0, tile_bytes(task, chunk, offset, TILE)});
    };
    at(0, chunked ? exchange.rank : 0);
    if (!chunked) return;
#pragma unroll
    for (u32 tile = 1; tile < RANKS; tile++) at(tile, rank_of(tile));
  }

  template <Grain GRAIN>
  DEVICE void read_input(Tiles& tiles, bool chunked, u64 offset) const {
    each_chunk(tiles, exchange.task.input, chunked, offset,
               [](Data& data, u64 address, Span span) { data.template read_by<GRAIN>(address, span); });
  }

  template <Grain GRAIN>
  DEVICE void write_output(Tiles& tiles, bool chunked, u64 offset) const {
    each_chunk(tiles, exchange.task.output, chunked, offset,
               [](Data& data, u64 address, Span span) { data.template write_by<GRAIN>(address, span); });
  }

  // Calls `visit(tile, slot, span)` for the current slot from or to each peer.
  template <class Visit>
  DEVICE void each_peer(bool sends, Visit visit) const {
    u64 addresses[RANKS];
#pragma unroll
    for (u32 tile = 1; tile < RANKS; tile++) addresses[tile] = warp_read(slots + count % 2 * SLOT, 2 * tile - 2 + sends);
#pragma unroll
    for (u32 tile = 1; tile < RANKS; tile++) visit(tile, End{addresses[tile], count}, whole(tile));
  }

  DEVICE Span whole(u32 tile) const { return {thread % WARP_THREADS, 0, exists(tile) ? TILE : 0}; }

  // Whether the end of every peer's message is here. It costs a fraction of reading the messages.
  DEVICE bool ends_arrived() const {
    const bool watches = thread % 2 == 0 && thread / 2 + 1 < exchange.ranks;
    Vector end{};
    load_slot(watches, slots + count % 2 * SLOT + SLOT - sizeof(Vector), end);
    return !warp_any(watches && !Wire::arrived(end, count, WARP_THREADS - 1));
  }

  // Puts the tile from each peer in place of the one that it was sent. Returns false if aborted.
  DEVICE bool receive(Tiles& tiles) const {
    const Task& task = exchange.task;
    Patience patience;
    // In a long call, polling whole messages would take bandwidth from the other lanes.
    while (task.span > u64(task.lanes) * TILE && !ends_arrived()) {
      if (warp_any(patience.exhausted(task))) return false;
    }
    for (;;) {
      // A condition on these loads would part them, so a tile that does not exist reads two idle vectors.
      each_peer(false, [&](u32 tile, End slot, Span) {
        tiles[tile].read_slot(slot, {(exists(tile) ? thread : 0) % WARP_THREADS, 0, TILE});
      });
      bool arrived = true;
#pragma unroll
      for (u32 tile = 1; tile < RANKS; tile++) arrived &= tiles[tile].arrived({0, count}, whole(tile));
      if (!warp_any(!arrived)) break;
      if (warp_any(patience.exhausted(task))) return false;
    }
#pragma unroll
    for (u32 tile = 1; tile < RANKS; tile++) tiles[tile].decode(whole(tile));
    return true;
  }

  // Leaves the fold of all tiles, in rank order, in the first.
  template <class Element>
  DEVICE void fold(Tiles& tiles) const {
    const auto source = [&](u32 rank, u32 v) {
      const Vector peer = choose(rank < exchange.rank, tiles[(rank + 1) % RANKS].payload(v), tiles[rank].payload(v));
      return choose(rank == exchange.rank, tiles[0].payload(v), peer);
    };
    fold_ranks<Element, RANKS>(exchange.task, tiles[0], [&](u32 rank) { return exists(rank); }, source);
  }

  // Returns false if the lane is broken.
  template <class Element>
  DEVICE bool run_tile(u64 offset, bool first_tile) {
    const Task& task = exchange.task;
    const bool ragged = offset + TILE > task.plain;
    const bool has_rest = __builtin_expect(ragged && (task.input | task.output | task.stride | task.limit) % 4 != 0, false);
    Tiles tiles = {};
    // A lone vector goes by words whatever it is: a branch would cost the smallest calls more.
    if (Data::VECTORS == 1 && !exchange.deals) read_input<Grain::Words>(tiles, false, offset);
    else if (ragged) read_input<Grain::Words>(tiles, exchange.deals, offset);
    else read_input<Grain::Vectors>(tiles, exchange.deals, offset);
    // Here, these loads are in flight together with those of the input.
    if (first_tile) {
      const u32 port = 2 * rank_of(thread / 2 + 1) + thread % 2;
      count = load_own<u64>(home(task, lane, 0));
      slots = load_own<u64>(home(task, lane, port < task.port_pitch ? port : 2 * rank_of(1)) + offsetof(Port, slots));
    }
    if (has_rest) read_input<Grain::Rest>(tiles, exchange.deals, offset);
    if (count == BROKEN) return false;
#pragma unroll 1
    for (bool first_hop = true;; first_hop = false) {
      count++;
      if (first_hop && exchange.deals) {
        each_peer(true, [&](u32 tile, End slot, Span span) { tiles[tile].write_slot(slot, span); });
      } else {
        each_peer(true, [&](u32, End slot, Span span) { tiles[0].write_slot(slot, span); });
      }
      if (!receive(tiles)) return false;
      if (ends_kernel && offset + u64(task.lanes) * TILE >= task.span) admit_successor();
      if (!FOLDS<Element> || !first_hop) break;
      if constexpr (FOLDS<Element>) fold<Element>(tiles);
      if (!exchange.collects) break;
    }
    if (Data::VECTORS == 1 && !exchange.collects) write_output<Grain::Words>(tiles, false, offset);
    else if (ragged) write_output<Grain::Words>(tiles, exchange.collects, offset);
    else write_output<Grain::Vectors>(tiles, exchange.collects, offset);
    if (has_rest) write_output<Grain::Rest>(tiles, exchange.collects, offset);
    return true;
  }

  template <class Element>
  DEVICE void run() {
    const Task& task = exchange.task;
    const u64 first = u64(lane) * TILE;
    u64 offset = first;
    bool running;
    await_predecessor();
    if (is_done_already(task)) return;
#pragma unroll 1
    do {
      running = run_tile<Element>(offset, offset == first);
      offset += u64(task.lanes) * TILE;
    } while (running && offset < task.span);
    if (thread == 0) store_own(home(task, lane, 0), running ? count : BROKEN);
  }
};

// A series has LL only.
template <class Element, bool LONE, u32 RANKS>
DEVICE void run_exchange_lane(const Exchange& exchange, u32 lane) {
  if (!LONE || exchange.task.protocol == Protocol::Ll) {
    Lane<Ll, 1, RANKS>{exchange, LONE, lane, warp_thread(), 0, 0}.template run<Element>();
  } else {
    Lane<Ll128, EXCHANGE_RANKS / RANKS, RANKS>{exchange, LONE, lane, warp_thread(), 0, 0}.template run<Element>();
  }
}

// A thread works each port of lane 0, and counts the labels in `seen`. They lie where other links have their counters.
DEVICE void compare_labels(const Exchange& exchange) {
  const Task& task = exchange.task;
  const u32 index = warp_thread();
  const bool works = index < task.port_pitch && index / 2 != exchange.rank, sends = index % 2;
  await_predecessor();
  if (is_done_already(task)) return;
  const Port port = load_own<Port>(home(task, 0, works ? index : 0));
  const u64 place = port.seen % 2 * sizeof(Vector);
  if (works && sends) post_note(port.post + place, port.seen, task.label);
  warp_sync();
  if (works) store_own(home(task, 0, index) + offsetof(Port, seen), port.seen + 1);
  if (works && !sends) await_label(task, port.poll + place, port.seen);
  warp_sync();
}

template <class Element, bool LONE = true>
DEVICE void run_exchange(const Exchange& exchange) {
  const u32 lane = (block_index() * block_threads() + thread_index()) / WARP_THREADS;
  // The last warp has no lane, unless the call needs all that it may have.
  if (lane + 1 == grid_blocks() * block_threads() / WARP_THREADS) compare_labels(exchange);
  if (lane >= exchange.task.lanes) return;
  if (exchange.ranks == 2) run_exchange_lane<Element, LONE, 2>(exchange, lane);
  else if (exchange.ranks <= 4) run_exchange_lane<Element, LONE, 4>(exchange, lane);
  else run_exchange_lane<Element, LONE, 8>(exchange, lane);
}

template <class Element>
DEVICE void run_series(const Series& series) {
#pragma unroll 1
  for (u32 index = block_row(); index < series.count; index += series.rows) {
    run_exchange<Element, false>(series.exchanges[index]);
    // One thread has stored the lane's count, and all load it.
    warp_sync();
  }
}

// Runs an all-pairs plan as straight-line code. crates/exec/src/all_pairs.rs says which plans those are.
//
// Each warp is a channel, and needs no barrier. All links of a channel carry the same number of messages, so it keeps one
// count, in its first connector. A link has no credits. A rank has at most half as many messages under way as there are slots, so a peer
// that has sent message `m` has read all up to `m - depth / 2`. Every message fills its slot, so a flag is at most `depth` messages old.
#pragma once

#include "../protocols/connector.cuh"
#include "../protocols/step.cuh"
#include "../sync/stamp.cuh"

DEVICE Vector choose(bool first, Vector a, Vector b) { return {first ? a.low : b.low, first ? a.high : b.high}; }

// A warp that serves up to `FAN` ranks. Operand 0 is this rank's, and the peers' follow in rank order. Its runs of loads and
// stores have no branch, since the compiler would make each access wait for the one before. In a ring the peers are the two neighbours.
template <class Format, u32 UNITS, u32 FAN, bool RING = false>
struct Channel {
  using Hop = Step<Format, UNITS, FAN>;
  static constexpr int SLICE = Hop::BYTES, SLOT = UNITS * UNIT_BYTES;

  const AllPairs& call;
  bool ends_kernel;
  u32 channel, ahead;  // So many messages of earlier calls are under way on the channel.
  u32 thread = warp_thread();
  const Task& task = call.task;
  u64 count = 0;  // 0 until the connectors are loaded.
  u64 slots = 0;  // Threads `2 * i` and `2 * i + 1` hold the slots from and to the peer of operand `i + 1`.

  DEVICE bool exists(u32 i) const { return RING || i <= FAN / 2 || i < call.ranks; }
  DEVICE u32 rank_of(u32 i) const { return RING ? call.neighbours >> i / 2 * 4 & 0xf : i == 0 ? call.rank : i - (i <= call.rank); }
  DEVICE u64 round_bytes() const { return u64(task.channels) * SLICE; }
  DEVICE u64 count_address() const { return connector_address(task, channel, 0); }
  DEVICE u64 current_slot(u64 first_slot) const { return first_slot + (u32(count) & (call.depth - 1)) * SLOT; }

  DEVICE u64 slots_address() const {
    const u32 index = 2 * rank_of(thread / 2 + 1) + thread % 2;
    return connector_address(task, channel, index < task.connector_pitch ? index : 2 * rank_of(1)) + offsetof(Connector, slots);
  }

  // The slice of each rank's chunk, or of the buffer's only one. Where nothing is reduced, all chunks are equally long.
  template <class Element, bool ALIGNED>
  DEVICE auto chunks(u64 buffer, bool is_chunked, u64 offset) const {
    return [=](auto visit) {
      const auto at = [&](u32 i, u32 chunk) {
        const int bytes = REDUCES<Element> ? slice_bytes(task, chunk, offset, SLICE) : exists(i) ? slice_bytes(task, 0, offset, SLICE) : 0;
        visit(i, Buffer<ALIGNED>{buffer + chunk * task.stride + offset, {thread, 0, bytes}});
      };
      at(0, is_chunked ? call.rank : 0);
      if (!is_chunked) return;
#pragma unroll
      for (u32 i = 1; i < FAN; i++) at(i, rank_of(i));
    };
  }

  // The current slot from or to each peer.
  DEVICE auto links(bool sends) const {
    struct { u64 at[FAN]; } first;
#pragma unroll
    for (u32 i = 1; i < FAN; i++) first.at[i] = warp_read(slots, 2 * i - 2 + sends);
    return [=](auto visit) {
      const Vector flags = stamp(task.op_tag, count);
#pragma unroll
      for (u32 i = 1; i < FAN; i++) visit(i, Slot{current_slot(first.at[i]), flags, {thread % WARP_THREADS, 0, SLICE}, exists(i)});
    };
  }

  // Puts the message from each peer in place of the one that it was sent. Returns false if aborted.
  DEVICE bool receive(Hop& hop, bool is_long) const {
    const auto from = links(false);
    const bool watches = thread % 2 == 0 && thread / 2 + 1 < (RING ? FAN : call.ranks);
    const u64 last_vector = current_slot(slots) + SLOT - sizeof(Vector);
    const auto may_go_on = [&](bool has_all) { return check_stamps<Format>(task, watches, last_vector, count, has_all); };
    Spin spin;
    // In a long call, polling whole messages would take bandwidth from the other channels. So it first waits for their ends.
    while (is_long) {
      Vector end{};
      load_slot(watches, last_vector, end);
      if (!warp_any(watches && !has_number(Format::flag(end), count))) break;
      if (spin.is_due() && !may_go_on(false)) return false;
    }
    // A wait looks at op tags too, since one peer may be in another call while a second never sends.
    return hop.receive(from, from, [&](u32 stray) {
      const bool has_all = !warp_any(stray & NUMBER_BITS);
      if (__builtin_expect(!has_all && !spin.is_due(), true)) return Poll::Again;
      return !may_go_on(has_all) ? Poll::Stop : has_all ? Poll::Accept : Poll::Again;
    });
  }

  // Leaves the reduction of all operands, in rank order, in the first.
  template <class Element>
  DEVICE void reduce(Hop& hop) const {
    using Part = Batch<Format, IS_NARROW<Element> ? 1 : UNITS>;
#pragma unroll
    for (u32 first = 0; first < Hop::Data::VECTORS; first += Part::VECTORS) {
      Reduction<Element, Part> reduction(task);
      reduction.take([&](u32 v, auto take) {
#pragma unroll
        for (u32 rank = 0; rank < FAN; rank++) {
          const Vector peer = choose(rank < call.rank, hop.at[(rank + 1) % FAN].payload(first + v), hop.at[rank].payload(first + v));
          const Vector source = choose(rank == call.rank, hop.at[0].payload(first + v), peer);
          if (exists(rank)) take(source, false);
        }
      });
      reduction.store(hop.at[0], true, first);
    }
  }

  // It follows the loads of the input, and is then in flight together with those. Returns false if the rank has been aborted.
  DEVICE bool load_connectors() {
    if (count == 0) {
      count = (load_own<u64>(count_address()) + ahead) | load_own<u64>(aborted_address(task));
      slots = load_own<u64>(slots_address());
    }
    return count != ABORTED;
  }

  // A series stores the counts itself.
  DEVICE void store_count() const { if (ends_kernel && thread == 0) store_own(count_address(), count); }

  // Runs the plan on one slice. Returns false if aborted.
  template <class Element, bool ALIGNED>
  DEVICE bool run_slice(u64 offset) {
    Hop hop;
    hop.load(chunks<Element, ALIGNED>(task.input, call.scatters, offset));
    if (!load_connectors()) return false;
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      count++;
      if (is_first && call.scatters) hop.store(links(true));
      else hop.broadcast(links(true));
      if (!receive(hop, task.span > round_bytes())) return false;
      if (ends_kernel && offset + round_bytes() >= task.span) admit_successor();
      if (!REDUCES<Element> || !is_first) break;
      if constexpr (REDUCES<Element>) reduce<Element>(hop);
      if (!call.gathers) break;
    }
    hop.store(chunks<Element, ALIGNED>(task.output, call.gathers, offset));
    return true;
  }

  // Calls `slice(is_aligned, offset)` for each slice. The aligned ones have a loop of their own, which is short enough to stay in the
  // instruction cache. Gives the new count, or 0.
  template <class Slice>
  DEVICE u64 run(Slice slice) {
    u64 offset = u64(channel) * SLICE;
    bool running = true;
    await_predecessor();
    if (task.role == Role::Fallback && is_done(task)) return 0;
#pragma unroll 1
    for (; running && offset < task.span && offset + SLICE <= task.aligned; offset += round_bytes()) {
      running = slice(std::true_type(), offset);
    }
#pragma unroll 1
    for (; running && offset < task.span; offset += round_bytes()) running = slice(std::false_type(), offset);
    store_count();
    return count;
  }

  // The same for an aligned one-shot sum of one slice, whose time is that of the instructions that follow the wait and of
  // fetching them. It does all that it can before the wait, and has no jump over what other calls need. It calls `on_sent()` and
  // `on_heard()` around the wait, and leaves the `sum` to its caller.
  //
  // If a peer is late or has another op tag, it gives 0 and leaves the call to code that has the checks. By then
  // it has only sent and counted the task, and to write the same message into the same slot again does no harm.
  template <class Element, class Sent, class Heard>
  DEVICE u64 small_sum(typename Hop::Data& sum, Sent on_sent, Heard on_heard) {
    Hop hop;
    slots = load_uncached(slots_address());
    await_predecessor();
    count = (load_uncached(count_address()) + ahead) | load_uncached(aborted_address(task));
    only_slice(task.input).load(hop.at[0]);
    const auto to = links(true), from = links(false);
    // The vote tells the compiler that the warp stays together.
    if (warp_any(count++ == ABORTED)) return ABORTED;
    hop.broadcast(to);
    count_task(task, channel, thread);
    on_sent();
    if (!hop.receive(from, from, [polls = 32](u32) mutable { return --polls != 0 ? Poll::Again : Poll::Stop; })) return 0;
    on_heard();
    store_count();

    // With these as constants, no code is left for other operators.
    Task plain = task;
    plain.op = Operator::Sum, plain.scaling = Scaling::None;
    Reduction<Element, typename Hop::Data> reduction(plain);
    reduction.take([&](u32 v, auto take) {
#pragma unroll
      for (u32 i = 0; i < FAN; i++) {
        if (i > 0 && exists(i)) take(hop.at[i].payload(v), false);
        if (i == call.rank) take(hop.at[0].payload(v), false);
      }
    });
    reduction.store(sum, true);
    return count;
  }

  DEVICE Buffer<true> only_slice(u64 buffer) const { return {buffer + channel * SLICE, {thread, 0, int(task.limit) - int(channel * SLICE)}}; }

  template <class Element>
  DEVICE u64 run_small_sum() {
    typename Hop::Data sum;
    const u64 result = small_sum<Element>(sum, [] {}, [&] { if (ends_kernel) admit_successor(); });
    if (result != 0 && result != ABORTED) only_slice(task.output).store(sum);
    return result;
  }
};

// Gives the channel's new count, or 0 if it keeps the old one. A call that is not `LONE` is one of a series, which has LL only.
template <class Element, bool LONE>
DEVICE u64 run_all_pairs(const AllPairs& call, u32 channel, u32 ahead) {
  u64 count = 0;
  if (channel >= call.task.channels) return 0;
  if constexpr (REDUCES<Element>) {
    if (call.is_small_sum) {
      with_fan(call.ranks, [&](auto fan) { count = Channel<Ll, 1, fan.value>{call, LONE, channel, ahead}.template run_small_sum<Element>(); });
    }
    if (count != 0) return count;
  }
  if (!call.is_small_sum) count_task(call.task, channel, warp_thread());
  const auto run = [&](auto it) { count = it.run([&](auto aligned, u64 offset) { return it.template run_slice<Element, aligned.value>(offset); }); };
  with_fan(call.ranks, [&](auto fan) {
    if (!LONE || call.task.protocol == Protocol::Ll) run(Channel<Ll, 1, fan.value>{call, LONE, channel, ahead});
    else if constexpr (LONE) run(Channel<Ll128, ALL_PAIRS_RANKS / fan.value, fan.value>{call, LONE, channel, 0});
  });
  return count;
}

DEVICE u32 grid_warp() { return (block_index() * block_threads() + thread_index()) / WARP_THREADS; }

// Runs the small calls of a group. A channel with over two slots has `width` warps of one block, which take calls `together`.
template <class Element>
DEVICE void run_series(const Series& series) {
#pragma unroll 1
  for (u32 first = block_row(); first < series.count; first += series.calls[first].together * series.rows) {
    const AllPairs& head = series.calls[first];
    const u32 width = head.depth > 2 ? series.width : 1, channel = grid_warp() / width, ahead = grid_warp() % width;
    const u32 messages = REDUCES<Element> && head.gathers ? 2 : 1;
    const u64 count = ahead < head.together ? run_all_pairs<Element, false>(series.calls[first + ahead * series.rows], channel, ahead * messages) : 0;
    // All have loaded the channel's count before the last stores it.
    block_sync();
    if (ahead + 1 == head.together && count != 0 && warp_thread() == 0) store_own(connector_address(head.task, channel, 0), count);
    block_sync();
  }
}

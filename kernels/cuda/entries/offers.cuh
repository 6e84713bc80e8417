// How ranks tell each other where their buffers lie, so that a plan can reach into those of a peer.
//
// The offers are a task's first message between each pair of ranks on a host. That is a release, and so also the opening barrier
// of a zero-copy plan: `await_predecessor` shows the stream's earlier writes to this grid only.
#pragma once

#include "team.cuh"

// How a task goes on: through slots only, also in its peers' buffers, not at all, or not until it is aborted.
enum class Course { Copies, Maps, Ends, Aborts };

// What a peer is told of a buffer, or 0 if that cannot serve.
DEVICE u64 word_for(const Offer& own, u32 peer) {
  if (!(own.word & IS_IPC) || own.base == 0) return own.word;
  const u64 start = load_own<u64>(own.base + peer * sizeof(u64));
  return start == 0 ? 0 : own.word + start;
}

// Where this rank has mapped the buffer that a peer has named. It is 0 unless both lie in one window, or both have IPC registrations.
DEVICE u64 mapped_address(const Offer& own, u32 peer, u64 theirs) {
  if (own.word & IS_IPC) return theirs & IS_IPC ? theirs - IS_IPC : 0;
  return theirs != 0 && (theirs ^ own.word) >> OFFSET_BITS == 0 ? own.base + peer * own.pitch + theirs % (1ull << OFFSET_BITS) : 0;
}

// Fills in the links of each pair whose offers agree. The program has both links of such a pair, side by side. A zero-copy plan
// runs only if all agree, and otherwise leaves the call to the next launch.
DEVICE Course trade_offers(const Task& task, const Team& team, Program program, const Offers& own, u32 channel) {
  bool stopped = false, agrees = false, declines = false;
  const auto each_pair = [&](auto visit) {
    team.each(program.links(), [&](u32 link) {
      if (!program.trades_offers(link) || team.links[link + 1].end != End::Sender || stopped) return;
      const u32 peer = program.connector(link) / 2;
      visit(team.links[link], team.links[link + 1], peer, Vector{word_for(own.input, peer), word_for(own.output, peer)});
    });
  };
  // The two words end the line of the op tag.
  if (task.trade & ANNOUNCES) {
    each_pair([&](Link&, Link& to, u32, Vector words) {
      const u64 slot = acquire_slot<Simple>(to, task, true);
      stopped = slot == 0;
      store_slot(!stopped, slot - sizeof(Vector), words);
      if (!stopped) release_slot<Simple>(to, task, to.count, 0, 0);
    });
  }
  if (!(task.trade & HEARS)) return team.sync_any(stopped) ? Course::Aborts : Course::Ends;
  each_pair([&](Link& from, Link& to, u32 peer, Vector words) {
    to.guard = guard_of(own.guard_connectors, peer);
    Vector theirs{};
    // With nothing to offer there is nothing to learn. The rest of the call keeps this rank from running ahead.
    if (words.low == 0 || words.high == 0) {
      from.count++;
    } else {
      const u64 slot = acquire_slot<Simple>(from, task, false);
      load_slot(slot != 0, slot - sizeof(Vector), theirs);
      stopped = slot == 0 || !await_op_tag(task, slot - LINE_BYTES, from.count - 1);
    }
    if (task.trade & SAME_OFFSETS && (theirs.low != words.low || theirs.high != words.high)) theirs = {};
    const u64 input = mapped_address(own.input, peer, theirs.low), output = mapped_address(own.output, peer, theirs.high);
    if (input != 0 && output != 0) from.mapped = task.trade & ZERO_COPY ? input : task.output, to.mapped = output;
    (to.mapped != 0 ? agrees : declines) = true;
    if (!stopped) release_slot<Simple>(from, task, from.count, 0, 0);
  });
  if (team.sync_any(stopped)) return Course::Aborts;
  if (!(task.trade & ZERO_COPY)) return team.sync_any(agrees) ? Course::Maps : Course::Copies;
  const bool maps = !team.sync_any(declines);
  if ((channel | team.thread) == 0) store_own(task.state + offsetof(CommState, is_done), u64(maps));
  return maps ? Course::Maps : Course::Ends;
}

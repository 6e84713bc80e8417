// The warps that run one channel of a task in the interpreter, and what they keep in shared memory.
#pragma once

#include "../protocols/connector.cuh"
#include "../sync/guard.cuh"
#include "program.cuh"

// A connector of the plan. If the pair's offers agree, a sender has `mapped` the peer's output, and has the `guard` for that. A receiver
// then has the peer's input in a zero-copy plan, and else its own output.
struct Link : Connector {
  u64 mapped, guard;
};

// An operand of the current stage. A buffer has no flag, and nor has a slot that holds plain data among flagged ones.
struct alignas(16) Location {
  u64 address, flag;
  u64 count;
  int bytes;
};

struct Team {
  u32 barrier, threads, thread;
  Link* links;
  Location* locations;

  DEVICE bool sync_any(bool vote) const { return barrier_any(barrier, threads, vote); }

  // Shares out the indices below `count`. A thread gets the same ones every time.
  template <class Visit>
  DEVICE void each(u32 count, Visit visit) const {
#pragma unroll 1
    for (u32 index = thread; index < count; index += threads) visit(index);
  }

  // The first warp passes `guard(index)` for the indices below `count`. Returns false if a peer has closed its windows.
  template <class Guard>
  DEVICE bool passes_guards(const Task& task, u32 count, Guard guard) const {
    return !sync_any(thread < WARP_THREADS && !begin_writes(task, [&](auto visit) {
      for (u32 index = thread; index < count; index += WARP_THREADS) visit(guard(index));
    }));
  }

  // Returns false if the rank has been aborted.
  DEVICE bool load_links(const Task& task, Program program, u32 channel) const {
    const bool aborted = thread == 0 && load_own<u64>(aborted_address(task)) != 0;
    each(program.links(), [&](u32 link) {
      const u64 address = connector_address(task, channel, program.connector(link));
      Connector connector = load_own<Connector>(address);
      if (connector.counts_at != 0) {
        const Vector counts = load_own<Vector>(address + connector.counts_at * i64(sizeof(Connector)));
        connector.count = counts.low, connector.seen = counts.high;
      }
      links[link] = {connector, 0, 0};
    });
    return !sync_any(aborted);
  }

  // A zero-copy task that is given up takes back its messages, since its user may then overwrite what a slower peer still reads.
  DEVICE void store_links(const Task& task, Program program, u32 channel, bool is_aborted) const {
    each(program.links(), [&](u32 link) {
      const u64 address = connector_address(task, channel, program.connector(link)) + links[link].counts_at * i64(sizeof(Connector));
      store_own(address, Vector{links[link].count, links[link].seen});
      if (is_aborted && task.trade & ZERO_COPY && links[link].end == End::Sender) store_release(links[link].post, 0);
    });
  }
};

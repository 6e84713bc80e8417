// The tallies of the tasks that a rank has started. The host never sees a graph being launched, so it learns from these
// whether a rank gets on, and whether two that wait have started the same collectives.
#pragma once

#include "access.cuh"

DEVICE u64 tally_address(u64 ledger, Role role) { return ledger + offsetof(Ledger, tallies) + u32(role) * sizeof(u64); }

// The first thread of the first lane counts a task. Nothing waits for that, so it may come before `await_predecessor`.
DEVICE void count_task(const Task& task, u32 lane, u32 thread) {
  // Given an address that all threads share, the assembler adds a branch and code to pool their sums.
  add_to_own((lane | thread) == 0, tally_address(task.ledger, task.role) + thread, task.label >> TALLY_BITS << TALLY_BITS | 1);
}

// transports/src/abort.rs reads this.
DEVICE void tell_of_wait(u64 abort, u64 ledger, u64 label) {
  const u32 others = u32(load_uncached(tally_address(ledger, Role::Other)));
  store_slot(true, abort + WAIT, {load_uncached(tally_address(ledger, Role::Opening)), label >> 32 << 32 | others << 1 | 1});
}

#include "ptx.h"

#include "entries/collectives.cu"
#include "entries/multicast.cu"
#include "entries/norm.cu"
#include "entries/service.cu"

Vector (*emulator_ask)(const Request&);

// For the emulator's own tests: each block waits until a word is not zero.
KERNEL(specimen_wait, u64, address) {
  while (load_acquire(address) == 0) {}
}

// Each of a warp's threads stores one vector of ones.
KERNEL(specimen_store, u64, address) { store_slot(true, address + 16 * thread_index(), {1, 1}); }

// Waits for the first of those stores to show, and counts the words of their first line that are missing.
KERNEL(specimen_count_missing, Vector, places) {
  Vector seen{};
  do load_slot(true, places.low + 16 * (thread_index() % 8), seen);
  while (!warp_any(seen.low | seen.high));
  u64 missing = 0;
  for (u32 thread = 0; thread < 8; thread++) missing += warp_read(2 - seen.low - seen.high, thread);
  if (thread_index() == 0) store_own(places.high, load_own<u64>(places.high) + missing);
}

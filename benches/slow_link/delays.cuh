// What the slow-link bed adds to the kernels. `build` puts calls of these into a copy of their source.
//
// A flag or a count carries the time at which it was stored, and a poll that starts less than the delay after that does not see it.
// So the delay comes on top of the GPU's own latency, and a message that has long been there costs nothing.
#pragma once

// driver.c sets it.
struct Bed {
  u32 nanoseconds, slots_are_remote, ranks;
};
extern "C" __constant__ Bed bed = {};

// Hopper's timer goes in steps of 32 ns. Times are kept in 16 bits of such ticks.
DEVICE u32 ticks() { return u32(nanoseconds()) / 32; }
// A store may be a little later than the start of the poll that sees it.
DEVICE bool is_under_way(u32 stored, u32 polled) { return u16(polled - stored + 64) < bed.nanoseconds / 32 + 64; }

DEVICE void round_trip() {
  if (bed.nanoseconds == 0) return;
  for (const u32 start = nanoseconds(); u32(nanoseconds()) - start < 2 * bed.nanoseconds;) __nanosleep(20);
}

DEVICE void read_own_slot() {
  if (bed.slots_are_remote) round_trip();
}

// Flags. The time takes the place of an op tag's bits, or of some of a number's.

constexpr u64 TIME_BITS = 0xffff0000;

DEVICE Vector with_time(Vector flags) {
  const u64 now = ticks() << 16;
  return {(flags.low & ~TIME_BITS) | now, (flags.high & ~TIME_BITS) | now};
}

DEVICE bool flag_is_under_way(u64 flag, u64 expected) { return is_under_way(u32(flag) >> 16, u32(expected) >> 16); }
DEVICE u64 stray_or_late(u64 flag, u64 expected) { return ((flag ^ expected) & ~TIME_BITS) | flag_is_under_way(flag, expected); }

// Counts and credits. The times of the last four lie in the second half of the count's line.

DEVICE u64 post_time(u64 address, u64 count) {
  asm volatile("st.relaxed.sys.global.u16 [%0], %1;" ::"l"(address + 64 + count % 4 * 2), "h"(u16(ticks())) : "memory");
  return count;
}

DEVICE u64 load_late_count(u64 address) {
  const u32 now = ticks();
  u64 times, count;
  LOAD_WORD("ld.relaxed.sys.global.u64", address + 64, times);
  LOAD_WORD("ld.acquire.sys.global.u64", address, count);
  for (u32 hidden = 0; hidden < 4 && is_under_way(times >> count % 4 * 16, now); hidden++) count--;
  read_own_slot();
  return count;
}

// Multicast, for float32. driver.c maps the part of each rank 512 MiB after that of the one before.

#undef LOAD_SUM_IF
#undef STORE_ALL_IF
#define LOAD_SUM_IF(instruction, wanted, address, value) (TYPE == Summand::F32 ? sum_in_a_loop(wanted, address, value) : trap())
#define STORE_ALL_IF(instruction, wanted, address, value) store_in_a_loop(wanted, address, value)

DEVICE void sum_in_a_loop(bool wanted, u64 address, Vector& value) {
  float4 sum{};
  for (u64 rank = 0; rank < bed.ranks && wanted; rank++) {
    float4 part;
    asm volatile("ld.relaxed.sys.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w)
                 : "l"(address + (rank << 29)));
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  memcpy(&value, &sum, sizeof sum);
}

DEVICE void store_in_a_loop(bool wanted, u64 address, Vector value) {
  for (u64 rank = 0; rank < bed.ranks; rank++) STORE_IF("st.relaxed.sys.global.v2.u64", wanted, address + (rank << 29), value);
}

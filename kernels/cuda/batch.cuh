// Moves a few units between a warp's registers and memory. All loads of a batch are in flight together.
#pragma once

#include "protocols.cuh"

// Up to 16 bytes at any address. Nothing outside them is touched.
OUT_OF_LINE Vector load_ragged(u64 address, int bytes) {
  u32 words[4] = {};
#pragma unroll
  for (int word = 0; word < 4; word++) {
    if (address % 4 == 0 && 4 * word + 4 <= bytes) {
      words[word] = load_own<u32>(address + 4 * word);
      continue;
    }
#pragma unroll
    for (int byte = 4 * word; byte < 4 * word + 4; byte++) {
      if (byte < bytes) words[word] |= u32(load_own<u8>(address + byte)) << byte % 4 * 8;
    }
  }
  return {u64(words[1]) << 32 | words[0], u64(words[3]) << 32 | words[2]};
}

OUT_OF_LINE void store_ragged(u64 address, int bytes, Vector vector) {
#pragma unroll
  for (int word = 0; word < 4; word++) {
    const u32 value = u32((word < 2 ? vector.low : vector.high) >> word % 2 * 32);
    if (address % 4 == 0 && 4 * word + 4 <= bytes) {
      store_own(address + 4 * word, value);
      continue;
    }
#pragma unroll
    for (int byte = 4 * word; byte < 4 * word + 4; byte++) {
      if (byte < bytes) store_own(address + byte, u8(value >> byte % 4 * 8));
    }
  }
}

// A thread's share of `UNITS` consecutive units. `bytes` is the payload that the whole warp moves.
template <class Wire, u32 UNITS>
struct Batch {
  Share units[UNITS];

  static DEVICE u32 thread() { return thread_index() % WARP_THREADS; }

  // Calls `visit(vector, offset)` for each vector of payload that lies within `bytes`.
  template <class Visit>
  DEVICE void each_payload(int bytes, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < UNITS * Wire::VECTORS; i++) {
      const u32 unit = i / Wire::VECTORS, vector = i % Wire::VECTORS;
      const int offset = unit * Wire::PAYLOAD + Wire::offset(vector, thread());
      if (offset < bytes) visit(units[unit].at[vector], offset);
    }
  }

  // Calls `visit(unit, vector, offset)` for each slot vector that carries some of `bytes`.
  template <class Visit>
  static DEVICE void each_on_wire(int bytes, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < UNITS * 2; i++) {
      const u32 unit = i / 2, vector = i % 2;
      if (Wire::travels(vector, thread(), bytes - int(unit * Wire::PAYLOAD))) visit(unit, vector, i * 512 + thread() * 16);
    }
  }

  DEVICE void read_buffer(u64 address, int bytes) {
    if ((u32(address) | bytes) % 16 == 0) {
      each_payload(bytes, [&](Vector& vector, int offset) { vector = load_buffer(address + offset); });
    } else {
      each_payload(bytes, [&](Vector& vector, int offset) { vector = load_ragged(address + offset, bytes - offset); });
    }
  }

  DEVICE void write_buffer(u64 address, int bytes) {
    if ((u32(address) | bytes) % 16 == 0) {
      each_payload(bytes, [&](Vector& vector, int offset) { store_buffer(address + offset, vector); });
    } else {
      each_payload(bytes, [&](Vector& vector, int offset) { store_ragged(address + offset, bytes - offset, vector); });
    }
  }

  // Loads slot vectors as they are. Once they have `arrived`, `decode` leaves the payload.
  DEVICE void read_slot(u64 address, int bytes) {
    warp_sync();  // LL128 needs the threads of a line in one access.
    each_on_wire(bytes, [&](u32 unit, u32 vector, u32 offset) { units[unit].at[vector] = load_slot(address + offset); });
  }

  DEVICE bool arrived(u64 flag, int bytes) const {
    bool missing = false;
    each_on_wire(bytes, [&](u32 unit, u32 vector, u32) { missing |= !Wire::arrived(units[unit].at[vector], flag, thread()); });
    return !warp_any(missing);
  }

  DEVICE void decode() {
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) units[unit] = Wire::decode(units[unit], thread());
  }

  DEVICE void write_slot(u64 address, u64 flag, int bytes) const {
    warp_sync();
    each_on_wire(bytes, [&](u32 unit, u32 vector, u32 offset) {
      store_slot(address + offset, Wire::encode(units[unit], flag, thread()).at[vector]);
    });
  }
};

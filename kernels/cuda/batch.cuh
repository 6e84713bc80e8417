// Moves a few units between a warp's registers and memory. All loads of a batch are in flight together.
#pragma once

#include <type_traits>

#include "protocols.cuh"

// How a buffer is accessed. Whole, aligned vectors are fastest. Words, too, are in flight together, as is half a word at
// their end. What words leave out takes a slow pass by bytes after them.
enum class Grain { Vectors, Words, WordsAndHalf, Rest };

DEVICE Vector choose(bool first, Vector a, Vector b) { return {first ? a.low : b.low, first ? a.high : b.high}; }

// These two take the half of a word with which `bytes` may end, if that is within the vector.
DEVICE bool ends_in_half(int bytes) { return (bytes & ~12) == 2; }

DEVICE void load_last_half(int bytes, u64 address, Vector& vector) {
  const u64 half = u64(ends_in_half(bytes) ? load_own<u16>(address + u32(bytes) - 2) : 0) << (bytes & 4) * 8;
  vector = {vector.low | (bytes & 8 ? 0 : half), vector.high | (bytes & 8 ? half : 0)};
}

DEVICE void store_last_half(int bytes, u64 address, Vector vector) {
  const u16 half = (bytes & 8 ? vector.high : vector.low) >> (bytes & 4) * 8;
  if (ends_in_half(bytes)) store_own(address + u32(bytes) - 2, half);
}

// Whether a vector, with `bytes` from its start on, has any that an access by whole words leaves out.
DEVICE bool splits_words(u64 address, int bytes) { return bytes > 0 && (address % 4 != 0 || (bytes < 16 && bytes % 4 != 0)); }

// Up to 16 bytes at any address. Nothing outside them is touched.
OUT_OF_LINE Vector load_bytes(u64 address, int bytes) {
  Vector vector{};
#pragma unroll
  for (int byte = 0; byte < 16; byte++) {
    if (byte < bytes) (byte < 8 ? vector.low : vector.high) |= u64(load_own<u8>(address + byte)) << byte % 8 * 8;
  }
  return vector;
}

OUT_OF_LINE void store_bytes(u64 address, int bytes, Vector vector) {
#pragma unroll
  for (int byte = 0; byte < 16; byte++) {
    if (byte < bytes) store_own(address + byte, u8((byte < 8 ? vector.low : vector.high) >> byte % 8 * 8));
  }
}

// Consecutive units of a tile, and a thread of the warp that moves them.
struct Span {
  u32 thread, first_unit;
  int bytes;  // The payload that the whole warp moves.

  DEVICE Span in_words(u64 buffer) const { return {thread, first_unit, buffer % 4 == 0 ? bytes : 0}; }
};

template <class T = i64>
DEVICE T lesser(std::common_type_t<T> a, std::common_type_t<T> b) {
  return a < b ? a : b;
}

// The bytes of a chunk that lie in the `tile` bytes from `offset` on.
DEVICE int tile_bytes(const Task& task, u32 chunk, u64 offset, u32 tile) {
  const i64 left = lesser(task.limit - offset - chunk * task.stride, lesser(task.span - offset, tile));
  return left < 0 ? 0 : int(left);
}

// A thread's share of `UNITS` units. Unless an access is `RAGGED`, its buffer and bytes are multiples of 16.
template <class Wire, u32 UNITS>
struct Batch {
  static constexpr u32 VECTORS = UNITS * Wire::VECTORS;
  Share units[UNITS];

  DEVICE Vector& payload(u32 i) { return units[i / Wire::VECTORS].at[i % Wire::VECTORS]; }

  // Calls `visit(vector, address, bytes)` for each vector of payload, with the bytes from there on.
  template <class Visit>
  DEVICE void each_in_buffer(u64 buffer, Span span, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < VECTORS; i++) {
      const u32 in_unit = Wire::offset(i % Wire::VECTORS, span.thread), unit = i / Wire::VECTORS * Wire::PAYLOAD;
      const u64 address = buffer + (span.first_unit * Wire::PAYLOAD + in_unit) + unit;
      visit(payload(i), address, span.bytes - int(in_unit + unit));
    }
  }

  // Calls `visit(unit, vector, address, travels)` for each vector of slot.
  template <class Visit>
  static DEVICE void each_in_slot(u64 slot, Span span, Visit visit) {
    const u64 first = slot + (span.first_unit * UNIT_BYTES + span.thread * 16);
#pragma unroll
    for (u32 i = 0; i < UNITS * 2; i++) {
      const u32 unit = i / 2, vector = i % 2;
      visit(unit, vector, first + i * 512, Wire::travels(vector, span.thread, span.bytes - int(unit * Wire::PAYLOAD)));
    }
  }

  template <Grain GRAIN>
  DEVICE void read_by(u64 buffer, Span span) {
    each_in_buffer(buffer, span, [&](Vector& vector, u64 address, int bytes) {
      if (GRAIN == Grain::Vectors) load_buffer(bytes > 0, address, vector);
      if (GRAIN == Grain::Words || GRAIN == Grain::WordsAndHalf) load_buffer_words(bytes, address, vector);
      if (GRAIN == Grain::WordsAndHalf) load_last_half(bytes, address, vector);
      if (GRAIN == Grain::Rest && splits_words(buffer, bytes)) vector = load_bytes(address, bytes);
    });
  }

  template <Grain GRAIN>
  DEVICE void write_by(u64 buffer, Span span) {
    each_in_buffer(buffer, span, [&](Vector& vector, u64 address, int bytes) {
      if (GRAIN == Grain::Vectors) store_buffer(bytes > 0, address, vector);
      if (GRAIN == Grain::Words || GRAIN == Grain::WordsAndHalf) store_buffer_words(bytes, address, vector);
      if (GRAIN == Grain::WordsAndHalf) store_last_half(bytes, address, vector);
      if (GRAIN == Grain::Rest && splits_words(buffer, bytes)) store_bytes(address, bytes, vector);
    });
  }

  template <bool RAGGED>
  DEVICE void read_buffer(u64 buffer, Span span) {
    read_by<RAGGED ? Grain::Words : Grain::Vectors>(buffer, RAGGED ? span.in_words(buffer) : span);
    if (RAGGED && (buffer | span.bytes) % 4 != 0) read_by<Grain::Rest>(buffer, span);
  }

  template <bool RAGGED>
  DEVICE void write_buffer(u64 buffer, Span span) {
    write_by<RAGGED ? Grain::Words : Grain::Vectors>(buffer, RAGGED ? span.in_words(buffer) : span);
    if (RAGGED && (buffer | span.bytes) % 4 != 0) write_by<Grain::Rest>(buffer, span);
  }

  // The warp must be converged for an access to a slot: LL128 needs the threads of a line in one access.
  // A slot's vectors are loaded as they are. Once their flags are right, `decode` leaves the payload.
  DEVICE void read_slot(u64 slot, Span span) {
    each_in_slot(slot, span, [&](u32 unit, u32 vector, u64 address, bool travels) {
      load_slot(travels, address, units[unit].at[vector]);
    });
  }

  // The bits in which either half of any flag that was read differs from `flags`.
  DEVICE u32 stray_bits(Vector flags, Span span) const {
    u32 bits = 0;
    each_in_slot(0, span, [&](u32 unit, u32 vector, u64, bool travels) {
      const u64 stray = Wire::flag(units[unit].at[vector]) ^ (vector == 0 ? flags.low : flags.high);
      if (travels) bits |= u32(stray) | u32(stray >> 32);
    });
    return Wire::holds_flag(span.thread) ? bits : 0;
  }

  DEVICE void decode(Span span) {
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) units[unit] = Wire::decode(units[unit], span.thread);
  }

  DEVICE void write_slot(u64 slot, Vector flags, Span span) const {
    each_in_slot(slot, span, [&](u32 unit, u32 vector, u64 address, bool travels) {
      store_slot(travels, address, Wire::encode(units[unit], flags, span.thread).at[vector]);
    });
  }
};

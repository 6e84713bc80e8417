// A vector that is not aligned, or not whole.
#pragma once

#include "access.cuh"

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

// Of an aligned word's three bytes from `FIRST` on, those from `from` to before `to`. The others are 0.
template <int FIRST>
DEVICE u32 load_word_part(u64 address, int from, int to) {
  u32 word = 0;
#pragma unroll
  for (int byte = FIRST; byte < FIRST + 3; byte++) {
    word |= load_buffer_piece<1>(byte >= from && byte < to, address + byte) << 8 * byte;
  }
  return word;
}

// Stores the part of a word with which `bytes` may end, if that is within the vector.
DEVICE void store_last_part(int bytes, u64 address, Vector vector) {
  const u32 word = (bytes & 8 ? vector.high : vector.low) >> (bytes & 4) * 8, part = u32(bytes) < 16 ? bytes % 4 : 0;
#pragma unroll
  for (u32 byte = 0; byte < 3; byte++) store_buffer_byte(byte < part, address + (bytes & 12) + byte, word >> 8 * byte);
}

// Up to 15 bytes at any address.
OUT_OF_LINE void store_bytes(u64 address, int bytes, Vector vector) {
#pragma unroll
  for (int byte = 0; byte < 15; byte++) {
    if (byte < bytes) store_own(address + byte, u8((byte < 8 ? vector.low : vector.high) >> byte % 8 * 8));
  }
}

// The aligned words that cover a vector at any address. The first and the last may stick out of it by up to 3 and 4 bytes.
struct Words {
  u32 at[5];

  DEVICE void load(u64 address, bool first, bool middle, bool last) {
#pragma unroll
    for (u32 i = 0; i < 5; i++) at[i] = load_buffer_piece<4>(i == 0 ? first : i < 4 ? middle : last, address + 4 * i);
  }

  DEVICE Vector from(u32 address) const {
    const auto word = [&](u32 i) -> u64 { return u32((u64(at[i + 1]) << 32 | at[i]) >> address % 4 * 8); };
    return {word(1) << 32 | word(0), word(3) << 32 | word(2)};
  }
};

// The 16 bytes from byte `shift` of `own` on, which end in `next`.
DEVICE Vector shifted(Vector own, Vector next, u32 shift) {
  u32 words[8] = {u32(own.low),  u32(own.low >> 32),  u32(own.high),  u32(own.high >> 32),
                  u32(next.low), u32(next.low >> 32), u32(next.high), u32(next.high >> 32)};
#pragma unroll
  for (u32 i = 0; i < 6; i++) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (u32 i = 0; i < 5; i++) words[i] = shift & 4 ? words[i + 1] : words[i];
  return Words{{words[0], words[1], words[2], words[3], words[4]}}.from(shift);
}

DEVICE Vector warp_read(Vector vector, u32 thread) { return {warp_read(vector.low, thread), warp_read(vector.high, thread)}; }

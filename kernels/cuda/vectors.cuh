// A vector that is not aligned, or not whole.
#pragma once

#include "access.cuh"

// How a buffer is accessed. Whole, aligned vectors are fastest. Words, too, are in flight together, as is part of a word at
// their end.
enum class Grain { Vectors, Words, WordsAndHalf, WordsAndBytes };
template <Grain GRAIN>
constexpr Grain WITHOUT_PART = GRAIN == Grain::Vectors ? GRAIN : Grain::Words;

DEVICE Vector choose(bool first, Vector a, Vector b) { return {first ? a.low : b.low, first ? a.high : b.high}; }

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

// These two take the part of a word with which `bytes` may end, if that is within the vector.
DEVICE bool ends_in_half(int bytes) { return (bytes & ~12) == 2; }
DEVICE u32 last_part(int bytes) { return u32(bytes) < 16 ? bytes % 4 : 0; }

template <Grain GRAIN>
DEVICE void load_last_part(int bytes, u64 address, Vector& vector) {
  u64 part = 0;
  if (GRAIN == Grain::WordsAndBytes) part = load_word_part<0>(address + (bytes & 12), 0, last_part(bytes));
  if (GRAIN == Grain::WordsAndHalf) part = ends_in_half(bytes) ? load_own<u16>(address + u32(bytes) - 2) : 0;
  part <<= (bytes & 4) * 8;
  vector = {vector.low | (bytes & 8 ? 0 : part), vector.high | (bytes & 8 ? part : 0)};
}

template <Grain GRAIN>
DEVICE void store_last_part(int bytes, u64 address, Vector vector) {
  const u32 word = (bytes & 8 ? vector.high : vector.low) >> (bytes & 4) * 8;
  if (GRAIN == Grain::WordsAndHalf && ends_in_half(bytes)) store_own(address + u32(bytes) - 2, u16(word));
#pragma unroll
  for (u32 byte = 0; byte < 3 && GRAIN == Grain::WordsAndBytes; byte++) {
    store_buffer_byte(byte < last_part(bytes), address + (bytes & 12) + byte, word >> 8 * byte);
  }
}

// A vector of which the first `bytes` exist.
template <Grain GRAIN>
DEVICE void load_by(int bytes, u64 address, Vector& vector) {
  if (GRAIN == Grain::Vectors) return load_buffer(bytes > 0, address, vector);
  load_buffer_words(bytes, address, vector);
  load_last_part<GRAIN>(bytes, address, vector);
}

template <Grain GRAIN>
DEVICE void store_by(int bytes, u64 address, Vector vector) {
  if (GRAIN == Grain::Vectors) return store_buffer(bytes > 0, address, vector);
  store_buffer_words(bytes, address, vector);
  store_last_part<GRAIN>(bytes, address, vector);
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

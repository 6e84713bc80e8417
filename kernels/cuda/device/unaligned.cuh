// A vector that is not aligned, or not whole. Every kernel's misaligned accesses are these two functions.
//
// The vector's head is the bytes before its first aligned word, its body the whole words, and its tail the bytes after them.
// Nothing else is touched. There is no branch, so the accesses of several vectors are in flight together.
#pragma once

#include "access.cuh"

template <class T = i64>
DEVICE T lesser(std::common_type_t<T> a, std::common_type_t<T> b) { return a < b ? a : b; }

// The bytes of each part, for a vector of which only the first `bytes` exist. That may be less than 0, or more than 16.
// A head is at most a byte and then an aligned pair, and a tail is at most such a pair and then a byte.
struct HeadBodyTail {
  int head, body, tail;

  DEVICE HeadBodyTail(u64 address, int bytes) {
    bytes = bytes < 0 ? 0 : lesser<int>(bytes, sizeof(Vector));
    head = int(-address % 4) <= bytes ? -address % 4 : lesser<int>(address % 2, bytes);
    body = (bytes - head) & -4;
    tail = (bytes - head) & 3;
  }
};

DEVICE u32 shifted_down(u32 low, u32 high, int bytes) { return (u64(high) << 32 | low) >> 8 * bytes; }

// The bytes that do not exist are 0.
DEVICE Vector load_unaligned(u64 address, int bytes) {
  const HeadBodyTail parts(address, bytes);
  const int head = parts.head, body = parts.body, tail = parts.tail;
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = load_piece<4>(4 * i < body, address + head + 4 * i);
  const u32 first = load_piece<1>(head & 1, address) | load_piece<2>(head & 2, address + (head & 1)) << 8 * (head & 1);
  const u32 last = load_piece<2>(tail & 2, address + head + body) | load_piece<1>(tail & 1, address + head + body + (tail & 2)) << 8 * (tail & 2);
  const auto aligned = [&](int i) { return i < 0 ? shifted_down(0, first, head) : 4 * i == body ? last : words[i]; };
  const auto word = [&](int i) -> u64 { return shifted_down(aligned(i - 1), aligned(i), 4 - head); };
  return {word(1) << 32 | word(0), word(3) << 32 | word(2)};
}

DEVICE void store_unaligned(u64 address, int bytes, Vector vector) {
  const auto [head, body, tail] = HeadBodyTail(address, bytes);
  const u32 words[5] = {u32(vector.low), u32(vector.low >> 32), u32(vector.high), u32(vector.high >> 32), 0};
  u32 last = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 aligned = shifted_down(words[i], words[i + 1], head);
    store_piece<4>(4 * i < body, address + head + 4 * i, aligned);
    last = 4 * i == body ? aligned : last;
  }
  store_piece<1>(head & 1, address, words[0]);
  store_piece<2>(head & 2, address + (head & 1), words[0] >> 8 * (head & 1));
  store_piece<2>(tail & 2, address + head + body, last);
  store_piece<1>(tail & 1, address + head + body + (tail & 2), last >> 8 * (tail & 2));
}

// Moves the tiles of an all-gather, a reduce-scatter or an all-to-all, at any address and in few instructions.
//
// A thread's vector is not 16 bytes in a row. Its 4-byte words, or the halves or bytes of those if a chunk is not whole words,
// lie in rows in which the next belongs to the next thread. So a warp's access covers whole sectors except at its ends, and nothing
// passes between threads. All ranks must agree on this, since it is the order in the slots.
#pragma once

#include "rounds.cuh"

template <class Element>
constexpr u32 ELEMENT_BYTES = sizeof(typename Element::Stored);
template <>
constexpr u32 ELEMENT_BYTES<Bytes> = 1;

template <int VALUE>
using Constant = std::integral_constant<int, VALUE>;

// Drops the low `bits` of each word, and fills it up with those of `next`.
DEVICE Vector rolled(Vector vector, Vector next, u32 bits) {
  const auto word = [&](u32 own, u32 next) -> u64 { return own >> bits | next << (32 - bits); };
  const auto half = [&](u64 own, u64 next) { return word(own >> 32, next >> 32) << 32 | word(own, next); };
  return {half(vector.low, next.low), half(vector.high, next.high)};
}

template <class Element, class Base>
struct Striped {
  using Wire = typename Base::Wire;
  using Data = typename Base::Data;
  using Tiles = typename Base::Tiles;
  // The pieces of a word that are in flight together. With more vectors, to fetch that code takes longer than to wait for each.
  static constexpr int TOGETHER = Base::RANKS * Data::VECTORS <= 4 ? 4 : 1;

  Base base;
  const Exchange& exchange = base.exchange;
  const Task& task = exchange.task;

  DEVICE u64 end() const { return task.span; }

  // Calls `visit(vector, address, bytes, piece, pitch)` for each vector, with the bytes from the address on. If the buffer is not
  // whole words, it does so for each half or byte of a word, lowest first.
  template <class Visit>
  DEVICE void each_piece(Tiles& tiles, u64 buffer, u64 offset, bool chunked, Visit visit) const {
    const int bytes = lesser(task.span - offset, Base::TILE);
    const auto in_vector = [&](auto v, auto piece, u32 at) {
      constexpr int START = v.value * 512, PITCH = (v.value == 0 ? 512 : Wire::PAYLOAD - 512) / 4;
      const u32 stripe = piece.value == 4 ? 4 : exchange.stripe, column = (Wire::offset(v.value, base.thread) - START) / 16;
      const int first = START + column * stripe + (at & -stripe) * (PITCH / 4) + (at & (stripe - 1));
      base.each_whole_chunk(tiles, buffer + offset + u32(first), chunked, [&](Data& data, u64 address, Span span) {
#pragma unroll
        for (u32 unit = 0; unit < Base::UNITS; unit++) {
          const int left = (span.bytes != 0 ? bytes - first : 0) - int(unit * Wire::PAYLOAD);
          visit(data.units[unit].at[v.value], address + unit * Wire::PAYLOAD, left, piece, Constant<PITCH>());
        }
      });
    };
    const auto each = [&](auto piece) {
#pragma unroll TOGETHER
      for (u32 at = 0; at < 4; at += piece.value) {
        in_vector(Constant<0>(), piece, at);
        if constexpr (Wire::VECTORS > 1) in_vector(Constant<1>(), piece, at);
      }
    };
    // In LL128 only a rank whose own buffer is out of line comes here with less than words.
    const u32 starts = buffer | task.stride;
    if (__builtin_expect(starts % 4 == 0, true)) each(Constant<4>());
    else if (Wire::VECTORS == 1 && ELEMENT_BYTES<Element> <= 2 && starts % 2 == 0) each(Constant<2>());
    else each(Constant<1>());
  }

  DEVICE void read(Tiles& tiles, u64 offset) const {
    const auto load = [](Vector& vector, u64 address, int bytes, auto piece, auto pitch) {
      Vector part{};
      load_buffer_words<piece.value, pitch.value>(bytes, address, part);
      vector = piece.value == 4 ? part : rolled(vector, part, 8 * piece.value);
    };
    // A branch among the loads would part them.
    if (FOLDS<Element> || exchange.deals) each_piece(tiles, task.input, offset, true, load);
    else each_piece(tiles, task.input, offset, false, load);
  }

  DEVICE void write(Tiles& tiles, u64 offset) const {
    const auto store = [](Vector& vector, u64 address, int bytes, auto piece, auto pitch) {
      store_buffer_words<piece.value, pitch.value>(bytes, address, vector);
      if (piece.value < 4) vector = rolled(vector, {}, 8 * piece.value);
    };
    each_piece(tiles, task.output, offset, !FOLDS<Element>, store);
  }
};

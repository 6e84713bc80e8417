// The element types and their arithmetic. crates/exec/src/cpu gives the same bits, so the build turns
// fused multiply-add off.
#pragma once

#include "integers.cuh"

// Rounds to nearest even, dropping the low `DROPPED` bits.
template <u32 DROPPED>
DEVICE u32 round_off(u32 bits) {
  return (bits + (1u << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)) >> DROPPED;
}

// A format says how an element's bits become the value that is accumulated, and back.

template <class StoredAs, class ValueType>
struct Ieee {
  using Stored = StoredAs;
  using Value = ValueType;
  static DEVICE Value decode(Stored bits) { return as_float(bits); }
  static DEVICE Stored encode(Value value) { return as_bits(value); }
};

struct Half {
  using Stored = u16;
  using Value = float;
  static DEVICE float decode(u16 bits) { return from_half(bits); }
  static DEVICE u16 encode(float value) { return to_half(value); }
};

struct Bfloat {
  using Stored = u16;
  using Value = float;
  static DEVICE float decode(u16 bits) { return as_float(u32(bits) << 16); }
  static DEVICE u16 encode(float value) { return to_bfloat(value, value == value ? round_off<16>(as_bits(value)) : 0x7fff); }
};

// e4m3 (no infinities) and e5m2. Encoding saturates at the largest finite value.
template <u32 BITS>
struct Float8 {
  using Stored = u8;
  using Value = float;
  static constexpr u32 MANTISSA = BITS;
  static constexpr u32 BIAS = MANTISSA == 3 ? 7 : 15;
  static constexpr u32 LARGEST = MANTISSA == 3 ? 0x7e : 0x7b;

  static DEVICE float decode(u8 bits) {
    if (MANTISSA == 2) return from_half(bits << 8);
    return (bits & 0x7f) == 0x7f ? from_half(0x7fff) : from_half((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0f;
  }

  static DEVICE u8 encode(float value) {
    const u32 magnitude = as_bits(value) & 0x7fffffff;
    // A float this large has the fp8 subnormal as its last place, so adding it rounds.
    constexpr u32 ROUNDER = (127 + 24 - BIAS - MANTISSA) << 23;
    const u32 subnormal = as_bits(as_float(magnitude) + as_float(ROUNDER)) - ROUNDER;
    const u32 normal = round_off<23 - MANTISSA>(magnitude) - ((127 - BIAS) << MANTISSA);
    const u32 rounded = magnitude < (128 - BIAS) << 23 ? subnormal : normal;
    return value == value ? (as_bits(value) >> 24 & 0x80) | (rounded < LARGEST ? rounded : LARGEST) : 0x7f;
  }
};

template <class Format>
struct Float : Format {
  using Value = typename Format::Value;
  using ValueBits = decltype(as_bits(Value()));
  static constexpr bool INTEGER = false;

  static DEVICE Value identity(const Task& task) {
    if (task.op == Operator::Sum) return Value(-0.0);
    return task.op == Operator::Product ? Value(1) : as_float(~ValueBits(0));
  }
  static DEVICE Value sum(const Task&, Value a, Value b, Value weight) { return a + b * weight; }
  static DEVICE Value product(const Task&, Value a, Value b) { return a * b; }
  static DEVICE Value extreme(const Task& task, Value a, Value b) { return task.op == Operator::Min ? minimum(a, b) : maximum(a, b); }

  // What an input is multiplied by as it enters a reduction.
  static DEVICE Value weight(const Task& task) {
    return task.scaling == Scaling::Average ? as_float(ValueBits(task.scalar)) : Value(1);
  }

  static DEVICE Value factor(const Task& task) { return Format::decode(scalar_of<typename Format::Stored>(task)); }
};

// The element type of kernels that only move bytes.
struct Bytes;
template <class Element>
constexpr bool REDUCES = true;
template <>
constexpr bool REDUCES<Bytes> = false;

// One-byte floats. Widened, a vector of them takes 16 registers, so a warp reduces only one unit at a time.
template <class Element>
constexpr bool IS_NARROW = sizeof(typename Element::Stored) == 1;

// The elements of one vector, widened for arithmetic.
template <class Element>
struct Values {
  using Stored = typename Element::Stored;
  using Value = typename Element::Value;
  static constexpr u32 COUNT = sizeof(Vector) / sizeof(Stored);
  static constexpr bool IN_PAIRS = IS_NARROW<Element> && CONVERTS_FP8;

  Value at[COUNT];

  static DEVICE Values decode(Vector vector) {
    Values values;
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      const u64 half = i < COUNT / 2 ? vector.low : vector.high;
      if constexpr (IN_PAIRS) values.at[i] = from_half(halves_from_fp8<Element::MANTISSA>(half >> i % 8 / 2 * 16) >> i % 2 * 16);
      else values.at[i] = Element::decode(Stored(half >> (i % (COUNT / 2) * 8 * sizeof(Stored))));
    }
    return values;
  }

  static DEVICE Vector encode(Values values) {
    Vector vector{};
#pragma unroll
    for (u32 i = 0; i < COUNT; i += 1 + IN_PAIRS) {
      u64 bits;
      if constexpr (IN_PAIRS) bits = to_fp8<Element::MANTISSA>(values.at[i], values.at[i + 1]);
      else bits = Element::encode(values.at[i]);
      (i < COUNT / 2 ? vector.low : vector.high) |= bits << (i % (COUNT / 2) * 8 * sizeof(Stored));
    }
    return vector;
  }

  // In software, one-byte floats take too many instructions to be converted in line.
  static OUT_OF_LINE Values decode_apart(Vector vector) { return decode(vector); }
  static OUT_OF_LINE Vector encode_apart(Values values) { return encode(values); }
  static DEVICE Values unpack(Vector vector) { return IS_NARROW<Element> && !IN_PAIRS ? decode_apart(vector) : decode(vector); }
  DEVICE Vector pack() const { return IS_NARROW<Element> && !IN_PAIRS ? encode_apart(*this) : encode(*this); }

  // Replaces each value by `function(value, index)`.
  template <class Function>
  DEVICE Values& update(Function function) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) at[i] = function(at[i], i);
    return *this;
  }

  DEVICE void add(Vector source, Value weight, const Task& task) {
    update([&, values = unpack(source)](Value sum, u32 i) { return Element::sum(task, sum, values.at[i], weight); });
  }

  // For a product, a minimum or a maximum. In line, that would be a third of the code of one-byte floats.
  DEVICE Values& combine(Vector source, const Task& task) {
    const Values values = unpack(source);
    if (task.op == Operator::Product) return update([&](Value total, u32 i) { return Element::product(task, total, values.at[i]); });
    return update([&](Value total, u32 i) { return Element::extreme(task, total, values.at[i]); });
  }
  static OUT_OF_LINE Values combine_apart(Values totals, Vector source, const Task& task) { return totals.combine(source, task); }
};

// The end of an integer average.
template <class Element>
OUT_OF_LINE Vector divide(Vector vector, const Task& task) {
  return Values<Element>::unpack(vector).update([&](auto value, u32) { return Element::quotient(task, value); }).pack();
}

// PreMulSum. The product is rounded to the element type, because that is what peers receive.
template <class Element>
OUT_OF_LINE Vector premultiply(Vector vector, const Task& task) {
  const auto factor = Element::factor(task);
  return Values<Element>::unpack(vector).update([&](auto value, u32) { return Element::product(task, value, factor); }).pack();
}

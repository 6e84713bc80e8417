// The element types and their arithmetic. crates/exec/src/cpu gives the same bits, so the build turns
// fused multiply-add off.
#pragma once

#include "ptx.cuh"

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
template <u32 MANTISSA>
struct Float8 {
  using Stored = u8;
  using Value = float;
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
  static DEVICE Value lesser(const Task&, Value a, Value b) { return minimum(a, b); }
  static DEVICE Value greater(const Task&, Value a, Value b) { return maximum(a, b); }

  // What an input is multiplied by as it enters a fold.
  static DEVICE Value weight(const Task& task) {
    return task.scaling == Scaling::Average ? as_float(ValueBits(task.scalar)) : Value(1);
  }
};

// Signed and unsigned integers of one width share their code: flipping the sign bit orders one as the other.
template <class StoredAs, class ValueType>
struct Integer {
  using Stored = StoredAs;
  using Value = ValueType;
  static constexpr bool INTEGER = true;

  static DEVICE Value decode(Stored bits) { return bits; }
  static DEVICE Stored encode(Value value) { return Stored(value); }
  static DEVICE Value sign(const Task& task) { return Value(task.is_signed) << (8 * sizeof(Stored) - 1); }

  static DEVICE Value identity(const Task& task) {
    if (task.op == Operator::Min) return Stored(~sign(task));
    return task.op == Operator::Max ? sign(task) : Value(task.op == Operator::Product);
  }
  static DEVICE Value lesser(const Task& task, Value a, Value b) { return (a ^ sign(task)) < (b ^ sign(task)) ? a : b; }
  static DEVICE Value greater(const Task& task, Value a, Value b) { return a ^ b ^ lesser(task, a, b); }
  static DEVICE Value weight(const Task&) { return 1; }
};

// The element type of kernels that only move bytes.
struct Bytes;
template <class Element>
constexpr bool FOLDS = true;
template <>
constexpr bool FOLDS<Bytes> = false;

// Calls `fold(function)`, where `function(total, value, weight)` is the task's operator.
template <class Element, class Fold>
DEVICE void with_operator(const Task& task, Fold fold) {
  if (task.op == Operator::Sum) {
    fold([](auto a, auto b, auto weight) { return a + b * weight; });
  } else if (task.op == Operator::Product) {
    fold([](auto a, auto b, auto) { return a * b; });
  } else {
    const bool least = task.op == Operator::Min;
    fold([&](auto a, auto b, auto) { return least ? Element::lesser(task, a, b) : Element::greater(task, a, b); });
  }
}

template <class Element>
OUT_OF_LINE Vector divide(Vector vector, u32 ranks, typename Element::Value sign);

// The elements of one vector, widened for arithmetic.
template <class Element>
struct Values {
  using Stored = typename Element::Stored;
  using Value = typename Element::Value;
  static constexpr u32 COUNT = sizeof(Vector) / sizeof(Stored);

  Value at[COUNT];

  static DEVICE Values unpack(Vector vector) {
    Values values;
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      const u64 half = i < COUNT / 2 ? vector.low : vector.high;
      values.at[i] = Element::decode(Stored(half >> (i % (COUNT / 2) * 8 * sizeof(Stored))));
    }
    return values;
  }

  DEVICE Vector pack() const {
    Vector vector{};
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      (i < COUNT / 2 ? vector.low : vector.high) |= u64(Element::encode(at[i])) << (i % (COUNT / 2) * 8 * sizeof(Stored));
    }
    return vector;
  }

  // Replaces each value by `function(value, index)`.
  template <class Function>
  DEVICE void update(Function function) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) at[i] = function(at[i], i);
  }

  // A fold starts, takes its sources in turn, and gives its result.

  DEVICE void start(const Task& task) {
    update([identity = Element::identity(task)](Value, u32) { return identity; });
  }

  template <class Function>
  DEVICE void take(Vector source, Value weight, Function function) {
    const Values values = unpack(source);
    update([&](Value total, u32 i) { return function(total, values.at[i], weight); });
  }

  DEVICE Vector result(const Task& task, Action action) const {
    if constexpr (Element::INTEGER) {
      if (task.scaling == Scaling::Average && action == Action::Finish) {
        return divide<Element>(pack(), u32(task.scalar), Element::sign(task));
      }
    }
    return pack();
  }
};

// Leaves in `result` the finished fold of `source(rank, v)` over the ranks that exist, in their order, for each vector.
template <class Element, u32 RANKS, class Data, class Exists, class Source>
DEVICE void fold_ranks(const Task& task, Data& result, Exists exists, Source source) {
  with_operator<Element>(task, [&](auto function) {
#pragma unroll
    for (u32 v = 0; v < Data::VECTORS; v++) {
      Values<Element> total;
      total.start(task);
#pragma unroll
      for (u32 rank = 0; rank < RANKS; rank++) {
        const Vector vector = source(rank, v);
        if (exists(rank)) total.take(vector, Element::weight(task), function);
      }
      result.payload(v) = total.result(task, Action::Finish);
    }
  });
}

// PreMulSum. The product is rounded to the element type, because that is what peers receive.
template <class Element>
OUT_OF_LINE Vector premultiply(Vector vector, Scaling scaling, u64 scalar) {
  using Stored = typename Element::Stored;
  const auto factor = Element::decode(scaling == Scaling::Indirect ? load_own<Stored>(scalar) : Stored(scalar));
  auto values = Values<Element>::unpack(vector);
  values.update([&](auto value, u32) { return value * factor; });
  return values.pack();
}

// The end of an integer average: the wrapped sum is divided toward zero.
template <class Element>
OUT_OF_LINE Vector divide(Vector vector, u32 ranks, typename Element::Value sign) {
  using Stored = typename Element::Stored;
  auto values = Values<Element>::unpack(vector);
  values.update([&](auto value, u32) { return value & sign ? 0 - Stored(0 - value) / ranks : value / ranks; });
  return values.pack();
}

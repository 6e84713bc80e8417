// The integer element types. Signed and unsigned ones share their code: flipping the sign bit orders one as the other.
#pragma once

#include "../device/ptx.cuh"

// That of a PreMulSum.
template <class Stored>
DEVICE Stored scalar_of(const Task& task) {
  return task.scaling == Scaling::Indirect ? load_own<Stored>(task.scalar) : Stored(task.scalar);
}

template <class Word>
struct Integer {
  using Stored = Word;
  using Value = Word;
  static constexpr bool INTEGER = true;

  static DEVICE Word decode(Word bits) { return bits; }
  static DEVICE Word encode(Word value) { return value; }
  static DEVICE Word weight(const Task&) { return 1; }
  static DEVICE bool is_signed(const Task& task) { return task.element & IS_SIGNED; }

  // The end of an average: the wrapped sum is divided toward zero. `mask` has the element's bits.
  static DEVICE Word toward_zero(const Task& task, Word sum, Word mask) {
    const u32 ranks = task.scalar;
    return is_signed(task) && sum > mask / 2 ? (0 - ((0 - sum) & mask) / ranks) & mask : sum / ranks;
  }
};

struct Long : Integer<u64> {
  static DEVICE u64 sign(const Task& task) { return u64(is_signed(task)) << 63; }

  static DEVICE u64 identity(const Task& task) {
    if (task.op == Operator::Min) return ~sign(task);
    return task.op == Operator::Max ? sign(task) : task.op == Operator::Product;
  }
  static DEVICE u64 sum(const Task&, u64 a, u64 b, u64) { return a + b; }
  static DEVICE u64 product(const Task&, u64 a, u64 b) { return a * b; }
  static DEVICE u64 extreme(const Task& task, u64 a, u64 b) {
    return ((a ^ sign(task)) < (b ^ sign(task))) == (task.op == Operator::Min) ? a : b;
  }
  static DEVICE u64 factor(const Task& task) { return scalar_of<u64>(task); }
  static DEVICE u64 quotient(const Task& task, u64 sum) { return toward_zero(task, sum, ~0ull); }
};

// Integers of 8, 16 or 32 bits, as the task says. Those of a word are reduced at once, so they take no more registers than it does.
struct Packed : Integer<u32> {
  static DEVICE u32 bits(const Task& task) { return task.element & ~IS_SIGNED; }
  // All bits of the first element, the lowest bit of each, and the highest. A condition here would become a branch at every use.
  static DEVICE u32 mask(const Task& task) { return ~0u >> (32 - bits(task)); }
  static DEVICE u32 ones(const Task& task) {
    const u32 second = mask(task) + 1;
    return (1 + second) * (1 + second * second);
  }
  static DEVICE u32 tops(const Task& task) { return ones(task) << (bits(task) - 1); }
  static DEVICE u32 signs(const Task& task) { return is_signed(task) * tops(task); }

  static DEVICE u32 identity(const Task& task) {
    if (task.op == Operator::Min) return ~signs(task);
    return task.op == Operator::Max ? signs(task) : task.op == Operator::Product ? ones(task) : 0;
  }

  // The highest bits are added apart, so that nothing carries into the next element.
  static DEVICE u32 sum(const Task& task, u32 a, u32 b, u32) {
    const u32 top = tops(task);
    return ((a & ~top) + (b & ~top)) ^ ((a ^ b) & top);
  }

  static DEVICE u32 product(const Task& task, u32 a, u32 b) {
    u32 result = 0;
#pragma unroll
    for (u32 shift = 0; shift < 32; shift += 8) {
      const u32 element = (ones(task) & 1u << shift) * mask(task);
      result |= (a & element) * (b >> shift) & element;
    }
    return result;
  }

  static DEVICE u32 extreme(const Task& task, u32 a, u32 b) {
    // Where the highest bits are equal, the difference of the others says whether `a` is at least `b`.
    const u32 top = tops(task), difference = (a | top) - (b & ~top);
    const u32 at_least = ((a ^ b) & (a ^ signs(task))) | (~(a ^ b) & difference);
    const u32 takes_b = (at_least & top) ^ (task.op == Operator::Max) * top;
    return a ^ ((a ^ b) & (takes_b >> (bits(task) - 1)) * mask(task));
  }

  static DEVICE u32 factor(const Task& task) {
    return ones(task) * (bits(task) == 8 ? scalar_of<u8>(task) : bits(task) == 16 ? scalar_of<u16>(task) : scalar_of<u32>(task));
  }

  static DEVICE u32 quotient(const Task& task, u32 sums) {
    u32 result = 0;
#pragma unroll 1
    for (u32 shift = 0; shift < 32; shift += bits(task)) result |= toward_zero(task, sums >> shift & mask(task), mask(task)) << shift;
    return result;
  }
};

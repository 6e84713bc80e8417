// The operands of NVLS, in which the switch reduces and copies.
#pragma once

#include "../arithmetic/elements.cuh"
#include "operands.cuh"

// The element type of the kernels that have such operands. To them a step with one source is a copy, since its load has done the sum.
template <Summand TYPE>
struct Switched {
  static constexpr Summand SUMMAND = TYPE;
};

// That of a step which adds the sums of other hosts.
template <Summand TYPE>
struct SwitchedSum : Switched<TYPE>, Float<std::conditional_t<TYPE == Summand::F32, Ieee<u32, float>, std::conditional_t<TYPE == Summand::F16, Half, Bfloat>>> {};

template <Summand TYPE>
constexpr bool REDUCES<Switched<TYPE>> = false;
template <class Element>
constexpr bool MULTICASTS = false;
template <Summand TYPE>
constexpr bool MULTICASTS<Switched<TYPE>> = true;
template <Summand TYPE>
constexpr bool MULTICASTS<SwitchedSum<TYPE>> = true;

// Whole vectors at a multicast address. They lie as in a slot of Simple.
template <Summand TYPE>
struct Multicast {
  Slot slot;

  template <class Data>
  DEVICE void load(Data& data) const {
    slot.each(data, slot.span.thread, [](Share& unit, u32 half, u64 at, bool travels) { load_sum<TYPE>(travels, at, unit.at[half]); });
  }

  template <class Data>
  DEVICE void store(Data& data) const {
    slot.each(data, slot.span.thread, [](Share& unit, u32 half, u64 at, bool travels) { store_all(travels, at, unit.at[half]); });
  }
};

// The step template: a warp takes in its sources, reduces them, and stores the result to its destinations.
//
// Every kernel that moves data is made of it. Its parameters are independent: the protocol's `Format`, the `FAN` of operands
// that are in registers at once, and what each operand is. That is a `Slot`, or a `Buffer` of this rank or of a peer.
// Operands are given as a function that calls `visit(index, operand)` for each, so that a kernel may know them as it is
// compiled or look them up as it runs. Sources are all loaded before any is used, and so are in flight together.
#pragma once

#include "../arithmetic/elements.cuh"
#include "operands.cuh"

// What a wait does after a poll that has found a wrong flag.
enum class Poll { Again, Accept, Stop };

template <class Format, u32 UNITS, u32 FAN>
struct Step {
  using Data = Batch<Format, UNITS>;
  static constexpr int BYTES = UNITS * Format::PAYLOAD;

  Data at[FAN] = {};

  template <class Sources>
  DEVICE void load(Sources sources) {
    sources([&](u32 i, auto source) { source.load(at[i]); });
  }

  // Loads until the flags of the `slots` among the sources are right. While they are not, it asks `next(stray_bits)`.
  // Returns false if that says to stop.
  template <class Sources, class Slots, class Next>
  DEVICE bool receive(Sources sources, Slots slots, Next next) {
    for (;;) {
      load(sources);
      if (!Format::FLAGGED) return true;
      u32 stray = 0;
      slots([&](u32 i, Slot slot) { stray |= slot.stray_bits(at[i]); });
      if (!warp_any(stray)) break;
      const Poll poll = next(stray);
      if (poll == Poll::Stop) return false;
      if (poll == Poll::Accept) break;
    }
    slots([&](u32 i, Slot slot) { slot.decode(at[i]); });
    return true;
  }

  // Each destination gets the operand of its index.
  template <class Destinations>
  DEVICE void store(Destinations destinations) {
    destinations([&](u32 i, auto destination) { destination.store(at[i]); });
  }

  // All get the first.
  template <class Destinations>
  DEVICE void broadcast(Destinations destinations) {
    destinations([&](u32, auto destination) { destination.store(at[0]); });
  }
};

// The running result of a step, widened for arithmetic.
template <class Element, class Data>
struct Reduction {
  const Task& task;
  Values<Element> totals[Data::VECTORS];

  DEVICE explicit Reduction(const Task& task) : task(task) {
#pragma unroll
    for (auto& total : totals) total.update([identity = Element::identity(task)](auto, u32) { return identity; });
  }

  // `sources(v, take)` calls `take(vector, is_partial)` with vector `v` of each source, in the order of the reduction.
  template <class Sources>
  DEVICE void take(Sources sources) {
    const auto with = [&](auto function) {
#pragma unroll
      for (u32 v = 0; v < Data::VECTORS; v++) sources(v, [&](Vector source, bool is_partial) { function(totals[v], source, is_partial); });
    };
    // Each `with` is a copy of the code. Among floats the sum and the average are worth their own.
    const bool is_sum = task.op == Operator::Sum, is_average = !Element::INTEGER && task.scaling == Scaling::Average;
    if (is_sum && !is_average) with([&](auto& total, Vector source, bool) { total.add(source, 1, task); });
    else if (is_sum) with([&](auto& total, Vector source, bool is_partial) { total.add(source, is_partial ? 1 : Element::weight(task), task); });
    else if (IS_NARROW<Element>) with([&](auto& total, Vector source, bool) { total = total.combine_apart(total, source, task); });
    else with([&](auto& total, Vector source, bool) { total.combine(source, task); });
  }

  // Rounds the totals into the vectors from `first` on. If it is the last reduction, an integer average then divides.
  template <class Result>
  DEVICE void store(Result& result, bool is_last, u32 first = 0) const {
#pragma unroll
    for (u32 v = 0; v < Data::VECTORS; v++) {
      Vector& vector = result.payload(first + v) = totals[v].pack();
      if constexpr (Element::INTEGER) vector = __builtin_expect(is_last && task.scaling == Scaling::Average, false) ? divide<Element>(vector, task) : vector;
    }
  }
};

// Calls `run(fan)` with the least of 2, 4 and 8 that is enough for the ranks, as a constant.
template <class Run>
DEVICE void with_fan(u32 ranks, Run run) {
  if (ranks == 2) run(std::integral_constant<u32, 2>());
  else if (ranks <= 4) run(std::integral_constant<u32, 4>());
  else run(std::integral_constant<u32, 8>());
}

// One warp's part of a step: fold the sources and write the result to the destinations.
#pragma once

#include "batch.cuh"
#include "elements.cuh"
#include "link.cuh"

// A step as crates/exec/src/program.rs encodes it.
struct Step {
  const u32* words;
  u32 header;

  DEVICE explicit Step(const u32* words) : words(words), header(*words) {}
  DEVICE Action action() const { return Action(header >> 30); }
  DEVICE u32 chunk() const { return header >> 20 & 0x3ff; }
  DEVICE u32 sources() const { return header >> 10 & 0x3ff; }
  DEVICE u32 destinations() const { return header & 0x3ff; }
  DEVICE const u32* end() const { return words + 1 + sources() + destinations(); }
};

struct Operand {
  u32 word;
  DEVICE Place place() const { return Place(word >> 30); }
  DEVICE bool is_link() const { return word >> 31; }
  DEVICE u32 index() const { return word & 0xffff; }
};

// Consecutive units of a step, which one warp moves.
template <class Wire, u32 UNITS>
struct Piece {
  using Data = Batch<Wire, UNITS>;

  const Task& task;
  const OpenPort* ports;
  Step step;
  u64 chunk_offset;
  u32 slot_offset;
  int bytes;

  DEVICE Operand operand(u32 index) const { return {step.words[1 + index]}; }

  DEVICE u64 address(Operand operand) const {
    if (operand.is_link()) return ports[operand.index()].slot + slot_offset;
    return (operand.place() == Place::Input ? task.input : task.output) + operand.index() * task.stride + chunk_offset;
  }

  // Reads the sources from `first` on, as many as there are batches. Returns false if aborted.
  template <u32 COUNT>
  DEVICE bool read(Data (&data)[COUNT], u32 first) const {
    const u32 count = step.sources() - first;
    u32 missing = COUNT == 1 ? 1 : (1 << (count < COUNT ? count : COUNT)) - 1;
    for (Patience patience;;) {
#pragma unroll
      for (u32 i = 0; i < COUNT; i++) {
        if (!(missing >> i & 1)) continue;
        const Operand source = operand(first + i);
        if (source.is_link()) {
          data[i].read_slot(address(source), bytes);
        } else {
          data[i].read_buffer(address(source), bytes);
          missing ^= 1 << i;
        }
      }
#pragma unroll
      for (u32 i = 0; i < COUNT && Wire::FLAGGED; i++) {
        if (!(missing >> i & 1) || !data[i].arrived(ports[operand(first + i).index()].flag, bytes)) continue;
        data[i].decode();
        missing ^= 1 << i;
      }
      if (!Wire::FLAGGED || missing == 0) return true;
      if (warp_any(patience.exhausted(task))) return false;
    }
  }

  // `unchanged` is an address that holds the data already.
  DEVICE void write(Data& data, u64 unchanged) const {
#pragma unroll 1
    for (u32 i = 0; i < step.destinations(); i++) {
      const Operand destination = operand(step.sources() + i);
      const u64 to = address(destination);
      if (destination.is_link()) {
        data.write_slot(to, ports[destination.index()].flag, bytes);
      } else if (to != unchanged) {
        data.write_buffer(to, bytes);
      }
    }
  }

  DEVICE bool copy() const {
    Data data[1] = {};
    if (!read(data, 0)) return false;
    write(data[0], address(operand(0)));
    return true;
  }

  template <class Element>
  DEVICE bool fold() const {
    constexpr u32 VECTORS = UNITS * Wire::VECTORS;
    Values<Element> totals[VECTORS];
    const auto identity = Element::identity(task);
#pragma unroll
    for (u32 v = 0; v < VECTORS; v++) totals[v].update([&](auto, u32) { return identity; });

#pragma unroll 1
    for (u32 first = 0; first < step.sources(); first += Wire::FOLD_SOURCES) {
      Data data[Wire::FOLD_SOURCES] = {};
      if (!read(data, first)) return false;
#pragma unroll
      for (u32 i = 0; i < Wire::FOLD_SOURCES; i++) {
        if (first + i < step.sources()) accumulate(totals, data[i], operand(first + i).place());
      }
    }

    Data result = {};
#pragma unroll
    for (u32 v = 0; v < VECTORS; v++) {
      Vector& vector = result.units[v / Wire::VECTORS].at[v % Wire::VECTORS];
      vector = totals[v].pack();
      if constexpr (Element::INTEGER) {
        if (task.scaling == Scaling::Average && step.action() == Action::Finish) {
          vector = divide<Element>(vector, u32(task.scalar), Element::sign(task));
        }
      }
    }
    write(result, 0);
    return true;
  }

  template <class Element, u32 VECTORS>
  DEVICE void accumulate(Values<Element> (&totals)[VECTORS], Data& data, Place place) const {
    if (place == Place::Input && task.scaling >= Scaling::Immediate) {
      data.each_payload(bytes, [&](Vector& vector, int) { vector = premultiply<Element>(vector, task.scaling, task.scalar); });
    }
    const auto combine = [&](auto function) {
#pragma unroll
      for (u32 v = 0; v < VECTORS; v++) {
        const auto values = Values<Element>::unpack(data.units[v / Wire::VECTORS].at[v % Wire::VECTORS]);
        totals[v].update([&](auto total, u32 i) { return function(total, values.at[i]); });
      }
    };
    if (task.op == Operator::Sum) {
      const auto weight = place == Place::Partial ? 1 : Element::weight(task);
      combine([&](auto a, auto b) { return a + b * weight; });
    } else if (task.op == Operator::Product) {
      combine([](auto a, auto b) { return a * b; });
    } else {
      const bool least = task.op == Operator::Min;
      combine([&](auto a, auto b) { return least ? Element::lesser(task, a, b) : Element::greater(task, a, b); });
    }
  }
};

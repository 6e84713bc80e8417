// Reads a plan as crates/exec/src/code.rs encodes it.
#pragma once

#include "../device/ptx.cuh"

enum class Action : u32 { Copy, Reduce, Finish };
enum class Place : u32 { Input, Output, PartialOutput, Peer, Link, Partial, Direct };

struct Operand {
  u64 word;
  DEVICE Place place() const { return Place(word >> 61); }
  DEVICE bool is_link() const { return word >> 63; }
  DEVICE bool is_partial() const { return place() == Place::Partial || place() == Place::PartialOutput; }
  DEVICE bool opens_link() const { return word >> 60 & 1; }
  DEVICE u32 link() const { return word >> 44 & 0xffff; }

  // In a round of its loop.
  DEVICE u32 chunk(u32 round, u32 chunks) const {
    const u64 advanced = (word & 0x3fffff) + (word >> 22 & 0x3fffff) * round;
    return advanced < chunks ? advanced : advanced >> 32 == 0 ? u32(advanced) % chunks : advanced % chunks;
  }
};

// Where a step's operands lie among those of its stage.
struct Operands {
  u32 word;
  DEVICE u32 first() const { return word >> 20; }
  DEVICE u32 sources() const { return word >> 10 & 0x3ff; }
  DEVICE u32 destinations() const { return word & 0x3ff; }
};

struct Stage {
  const u32* words;
  u32 header = *words;

  DEVICE Action action() const { return Action(header >> 30); }
  DEVICE bool ends_loop() const { return header >> 29 & 1; }
  DEVICE bool is_wide() const { return header >> 28 & 1; }
  DEVICE bool sends_directly() const { return header >> 27 & 1; }
  DEVICE bool is_very_wide() const { return header >> 26 & 1; }
  DEVICE u32 operands() const { return header >> 12 & 0xfff; }
  DEVICE u32 steps() const { return header & 0xfff; }
  DEVICE u32 over_steps(u32 number) const { return u64(number) * words[1] >> 31; }
  DEVICE Operands step(u32 index) const { return {words[2 + index]}; }
  DEVICE const u32* operand_words(u32 index) const { return words + 2 + steps() + 2 * index; }
  DEVICE Operand operand(u32 index) const { return {u64(operand_words(index)[1]) << 32 | operand_words(index)[0]}; }
  DEVICE const u32* end() const { return operand_words(operands()); }
};

struct Program {
  const u32* words;
  DEVICE u32 chunks() const { return words[0]; }
  DEVICE u32 links() const { return words[1]; }
  DEVICE u32 connector(u32 link) const { return words[2 + link] >> 1; }
  DEVICE bool trades_offers(u32 link) const { return words[2 + link] & 1; }

  // Calls `run(stage, round)` in order, until that returns false. Says whether it never has.
  template <class Run>
  DEVICE bool each_stage(Run run) const {
    const u32 *loop = words + 2 + links(), *next = loop + 1;
#pragma unroll 1
    for (u32 round = 0; *loop != 0;) {
      const Stage stage{next};
      if (!run(stage, round)) return false;
      next = stage.end();
      if (!stage.ends_loop()) continue;
      if (++round == *loop) loop = next, round = 0;
      next = loop + 1;
    }
    return true;
  }
};

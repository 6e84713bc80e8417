// Moves the tiles of any exchange, at any address. It has a kernel of its own, since it would take registers from the others.
//
// Shifting a tile takes more time than moving it. So in an exchange with leads, a chunk's tiles are counted from the 32-byte
// sector in which it starts, and most need no shift. The bytes before the chunk are its lead. That of a collected chunk follows
// from its place in the output, and that of a dealt one from its place in the input.
#pragma once

#include "rounds.cuh"
#include "shifts.cuh"

template <class, class Base>
struct Shifted {
  using Data = typename Base::Data;
  using Tiles = typename Base::Tiles;
  static constexpr bool IS_WIDE = Base::Wire::VECTORS > 1;

  Base base;
  const Exchange& exchange = base.exchange;
  const Task& task = exchange.task;
  const u32 thread = base.thread;
  const bool leads = IS_WIDE && exchange.skew == Skew::Leads;
  // Each of the first threads works out what lies in one tile.
  const u32 peer = base.rank_of(thread % Base::RANKS);

  DEVICE u64 end() const { return task.span + (leads ? SECTOR_BYTES - 1 : 0); }
  DEVICE u32 lead_of(u32 rank) const { return leads ? rank * u32(task.stride) % SECTOR_BYTES : 0; }

  DEVICE int bytes_at(bool chunked, u64 offset) const {
    return tile_bytes(task, chunked ? peer : 0, offset, peer < exchange.ranks ? Base::TILE : 0);
  }

  // Whether all tiles are whole, given this thread's.
  DEVICE bool are_whole(u64 offset, int bytes) const {
    return IS_WIDE && !warp_any(offset == 0 || (peer < exchange.ranks && bytes != Base::TILE));
  }

  // Calls `visit(data, address, word)` with the lead taken off the address, and the word of the tile's thread.
  template <class Visit>
  DEVICE void each_tile(Tiles& tiles, u64 address, bool chunked, u32 lead, u32 word, Visit visit) const {
    base.each_whole_chunk(tiles, address, chunked, [&](Data& data, u64 at, Span) {
      const u32 both = warp_read(word * SECTOR_BYTES + lead, &data - tiles);
      visit(data, at - (IS_WIDE ? both % SECTOR_BYTES : 0), both / SECTOR_BYTES);
    });
  }

  DEVICE void read(Tiles& tiles, u64 offset) const {
    const bool chunked = exchange.deals;
    const u32 lead = lead_of(exchange.collects ? exchange.rank : peer);
    const int bytes = bytes_at(chunked, offset - lead);
    const u64 address = task.input + offset;
    if (are_whole(offset, bytes)) {
      if (leads && !exchange.collects && task.input % SECTOR_BYTES == 0) {
        return base.each_whole_chunk(tiles, address, true, [](Data& data, u64 at, Span span) {
          data.template read_by<Grain::Vectors>(at / SECTOR_BYTES * SECTOR_BYTES, span);
        });
      }
      if (exchange.collects && (task.input | task.stride) % 4 == 0) {
        return base.each_whole_chunk(tiles, address - lead_of(exchange.rank), chunked, [](Data& data, u64 at, Span span) {
          data.template read_by<Grain::Words>(at, span);
        });
      }
    }
    const Bounds bounds{task.input, task.input + (chunked ? task.limit : task.span)};
    const Cover own = Cover::of(address + (chunked ? peer : 0) * task.stride - lead, bytes, bounds);
    const auto each = [&](auto visit) { each_tile(tiles, address, chunked, lead, own.word, visit); };
    each([&](Data& data, u64 at, u32 word) { Cover{word}.read_inside(data, at, thread); });
    if (warp_any(own.sticks_out())) {
      bounds.load_ends(thread);
      each([&](Data& data, u64, u32 word) { Cover{word}.read_ends(data, thread); });
    }
    each([&](Data& data, u64 at, u32) { shift_down(data, at % 16, thread); });
  }

  DEVICE void write(Tiles& tiles, u64 offset) const {
    const bool chunked = exchange.collects;
    const u32 lead = lead_of(chunked ? peer : exchange.rank);
    const int bytes = bytes_at(chunked, offset - lead);
    const u64 address = task.output + offset;
    if (leads && chunked && task.output % SECTOR_BYTES == 0 && are_whole(offset, bytes)) {
      return base.each_whole_chunk(tiles, address, true, [](Data& data, u64 at, Span span) {
        data.template write_by<Grain::Vectors>(at / SECTOR_BYTES * SECTOR_BYTES, span);
      });
    }
    const u32 range = bytes * SECTOR_BYTES + (offset == 0 ? lead : 0);
    each_tile(tiles, address, chunked, lead, range, [&](Data& data, u64 at, u32 word) {
      write_shifted(data, at, IS_WIDE ? word % SECTOR_BYTES : 0, word / SECTOR_BYTES, thread);
    });
  }
};

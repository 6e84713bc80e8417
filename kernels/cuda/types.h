// What the host and the kernels share. src/layout.rs holds the same definitions, with their meaning.
#pragma once

#include <cstddef>
#include <type_traits>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(16) Vector {
  u64 low, high;
};

constexpr u32 WARP_THREADS = 32;
constexpr u32 BLOCK_THREADS = 512;
constexpr u32 UNIT_BYTES = 1024;
constexpr u32 LINE_BYTES = 128;
constexpr u32 INLINE_WORDS = 252;
constexpr u32 UPLOAD_WORDS = 1020;
constexpr u32 ALL_PAIRS_RANKS = 8;
constexpr u32 RING_UNITS = 2;
constexpr u32 SERIES_CALLS = 34;
constexpr u32 OFFSET_BITS = 40;
constexpr u32 OP_COUNT_BITS = 40;
constexpr u32 HISTORY_OP_COUNTS = 32;
constexpr u64 IS_IPC = 1ull << 63, PENDING = 1;
constexpr u64 ABORTED = ~0ull;
constexpr u8 IS_SIGNED = 1;

enum class Protocol : u8 { Ll, Ll128, Simple };
enum class Operator : u8 { Sum, Product, Min, Max };
enum class Scaling : u8 { None, Average, Immediate, Indirect };
enum class Role : u8 { Opening, Fallback, Other, Transfer, Put };
enum class Command : u64 { Wait, GiveUp, Trap };
enum class End : u8 { Receiver, Sender, SenderToProxy, SenderToCollNet };
enum Trade : u8 { ANNOUNCES = 1, HEARS = 2, ZERO_COPY = 4, SAME_OFFSETS = 8 };

// The offsets of the words of the abort page, of a window guard, and of a rank's line of the gates.
constexpr u64 COMMAND = 0, GAVE_UP = 8, MET_ANOTHER_CALL = 16, MET_CLOSED_WINDOW = 24;
constexpr u64 WAIT = LINE_BYTES, WAIT_OP_COUNT = WAIT + 16, HISTORY = 2 * LINE_BYTES;
constexpr u64 CLOSED_BY = 8, WRITERS = 16;
constexpr u64 IS_OPEN = 0, REACHED = 8, AWAITED = 16, CALL = 24;

struct alignas(16) Connector {
  u64 count, seen;
  u64 slots, poll;
  u64 post;
  int counts_at;
  u16 slot_lines;
  u8 depth;
  End end;
};

struct Task {
  u64 input, output;
  u64 stride, span, limit, aligned;
  u64 connectors, scalar, abort, op_tag, state;
  u32 slice, connector_pitch;
  u16 first_team, teams, channels, program, offers;
  Protocol protocol;
  Operator op;
  Scaling scaling;
  u8 element, trade;
  Role role;
};

struct Launch {
  u64 uploaded;
  u16 words, tasks, team_bytes;
  u8 team_shift, waits_for_no_peer;
  u32 image[INLINE_WORDS];
};

struct AllPairs {
  Task task;
  u8 rank, ranks, scatters, gathers, is_small_sum, depth, together, neighbours;
};

struct Rows {
  AllPairs of_row[ALL_PAIRS_RANKS];
};

struct Series {
  u16 count, rows, width;
  AllPairs calls[SERIES_CALLS];
};

struct Norm {
  AllPairs call;
  u64 output, residual, weight, bytes;
  u32 row_bytes;
  float epsilon;
  u32 sums, is_aligned;
};

struct Offer {
  u64 word, base, pitch;
};

struct Offers {
  Offer input, output;
  u64 guard_connectors;
};

struct CommState {
  u64 is_done, mapped_calls;
  u64 looked, aborted;
  u64 barrier;
  u64 op_counts[5];
};

struct Claim {
  u64 lines[2], target, ranks;
};

struct Gate {
  u64 lines, abort, state;
  u32 rank, ranks;
  u64 steps, op_tag;
};

struct Upload {
  u64 target, words;
  u32 image[UPLOAD_WORDS];
};

static_assert(sizeof(Connector) == 48 && sizeof(Task) == 112 && sizeof(AllPairs) == 120 && sizeof(Offers) == 56);
static_assert(sizeof(Norm) == 168 && sizeof(Launch) == 1024 && sizeof(Series) == 4088 && sizeof(Upload) == 4096);

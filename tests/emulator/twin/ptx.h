// The host twin of kernels/cuda/device/ptx.cuh. Each GPU thread is a coroutine, and whatever it asks of the
// hardware is a request to the emulator. src/gpu/thread.rs holds the same definitions.
#define ALLFOLD_PTX

#include <chrono>
#include <cmath>
#include <cstring>
#include <string_view>

#include "types.h"

enum class Kind : u8 {
  Thread, Block, Row, Threads, Blocks, Memory, WarpAny, WarpRead, Barrier, Load, Store, Add, Fence, Trap, LoadSum, StoreAll, AliasFence,
  AwaitPredecessor, AdmitSuccessor
};

struct Request {
  Kind kind;
  bool system, orders, is_idle;
  u8 bytes;
  u64 address;
  Vector value;
};

#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT Vector (*emulator_ask)(const Request&);

#define DEVICE inline
#define OUT_OF_LINE inline
#define KERNEL(name, Argument, argument)            \
  EXPORT const size_t name##_bytes = sizeof(Argument); \
  EXPORT void name(const Argument& argument)

// A poll takes a thousand times as long here, and the tests time how soon a wait notices a fault.
constexpr u32 SPINS_PER_CHECK = 64;

DEVICE u64 ask(Kind kind, u64 address = 0, u64 low = 0, u64 high = 0) {
  return emulator_ask({kind, false, false, false, 0, address, {low, high}}).low;
}

DEVICE u32 thread_index() { return ask(Kind::Thread); }
DEVICE u32 block_index() { return ask(Kind::Block); }
DEVICE u32 block_row() { return ask(Kind::Row); }
DEVICE u32 block_threads() { return ask(Kind::Threads); }
DEVICE u32 grid_blocks() { return ask(Kind::Blocks); }
DEVICE u32 warp_thread() { return thread_index() % WARP_THREADS; }
DEVICE u64 nanoseconds() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }
DEVICE u8* block_memory() { return reinterpret_cast<u8*>(ask(Kind::Memory)); }

DEVICE void trap() { ask(Kind::Trap); }
DEVICE bool warp_any(bool vote) { return ask(Kind::WarpAny, 0, vote); }
DEVICE u64 warp_read(u64 value, u32 thread) { return ask(Kind::WarpRead, thread, value); }
DEVICE void warp_sync() { warp_any(false); }
DEVICE bool barrier_any(u32 barrier, u32 threads, bool vote) { return ask(Kind::Barrier, barrier, vote, threads); }
DEVICE void block_sync() { barrier_any(0, block_threads(), false); }

DEVICE void await_predecessor() { ask(Kind::AwaitPredecessor); }
DEVICE void admit_successor() { ask(Kind::AdmitSuccessor); }

// An access has the order and scope that its instruction names, so a weakened one is weaker here too.
#define NAMES(instruction, word) std::bool_constant<std::string_view(instruction).find(word) != std::string_view::npos>()
#define ACCESS(kind, instruction, bytes, address, value)                                                  \
  emulator_ask({Kind::kind, NAMES(instruction, ".sys"),                                                   \
                NAMES(instruction, ".acquire") || NAMES(instruction, ".release"),                         \
                NAMES(instruction, "IDLE"), bytes, address, value})

#define LOAD_WORD(instruction, address, value) value = ACCESS(Load, instruction, 8, address, {}).low
#define STORE_WORD(instruction, address, value) ACCESS(Store, instruction, 8, address, (Vector{value, 0}))
#define FENCE(instruction) ACCESS(Fence, instruction, 0, 0, {})
#define LOAD_IF(instruction, wanted, address, value) \
  if (wanted) value = ACCESS(Load, instruction, 16, address, {})
#define STORE_IF(instruction, wanted, address, value) \
  if (wanted) ACCESS(Store, instruction, 16, address, value)
#define LOAD_SUM_IF(instruction, wanted, address, value) \
  if (wanted) value = ACCESS(LoadSum, instruction, 16, address, (Vector{NAMES(instruction, ".f16x2"), NAMES(instruction, ".bf16x2")}))
#define STORE_ALL_IF(instruction, wanted, address, value) \
  if (wanted) ACCESS(StoreAll, instruction, 16, address, value)
#define ALIAS_FENCE(instruction) ask(Kind::AliasFence)
#define ADD_IF(instruction, wanted, address, value) \
  if (wanted) ACCESS(Add, instruction, 8, address, (Vector{value, 0}))
#define LOAD_PIECE(instruction, BYTES, wanted, address, value) \
  if (wanted) value = ACCESS(Load, instruction, BYTES, address, {}).low & ~0u >> (32 - 8 * BYTES)
#define STORE_PIECE(instruction, BYTES, wanted, address, value) \
  if (wanted) ACCESS(Store, instruction, BYTES, address, (Vector{value, 0}))

template <class T>
DEVICE T load_own(u64 address) {
  constexpr u8 STEP = sizeof(T) < 16 ? sizeof(T) : 16;
  T result;
  for (size_t at = 0; at < sizeof(T); at += STEP) {
    const Vector part = ACCESS(Load, "ld", STEP, address + at, {});
    std::memcpy(reinterpret_cast<u8*>(&result) + at, &part, STEP);
  }
  return result;
}

template <class T>
DEVICE void store_own(u64 address, T value) {
  static_assert(sizeof(T) <= 16);
  Vector vector{};
  std::memcpy(&vector, &value, sizeof(T));
  ACCESS(Store, "st", sizeof(T), address, vector);
}

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE double as_float(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE u64 as_bits(double value) { return __builtin_bit_cast(u64, value); }
DEVICE u16 to_bfloat(float, u32 rounded) { return rounded; }
constexpr bool CONVERTS_FP8 = false;
template <u32 MANTISSA>
u32 halves_from_fp8(u16 pair);
template <u32 MANTISSA>
u16 to_fp8(float low, float high);
#ifdef __aarch64__
#define _Float16 __fp16  // There g++ knows the first name only from version 13 on.
#endif
DEVICE float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 to_half(float value) { return __builtin_bit_cast(u16, _Float16(value)); }

template <class T>
DEVICE T square_root(T value) {
  return std::sqrt(value);
}

template <class T>
DEVICE T minimum(T a, T b) {
  return a < b || b != b || (a == b && std::signbit(a)) ? a : b;
}

template <class T>
DEVICE T maximum(T a, T b) {
  return -minimum(-a, -b);
}

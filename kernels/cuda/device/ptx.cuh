// Everything that the kernels ask of the hardware. No other file holds inline assembly or a CUDA built-in.
// For tests with no GPU, tests/emulator/twin/ptx.h takes its place by defining the guard first.
#ifndef ALLFOLD_PTX
#define ALLFOLD_PTX

#include "../types.h"

#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__
#define KERNEL(name, Argument, argument) \
  extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 1) void name(const __grid_constant__ Argument argument)

// The spins of a wait between two looks for an abort. They take under a millisecond.
constexpr u32 SPINS_PER_CHECK = 1024;

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_row() { return blockIdx.y; }
DEVICE u32 block_threads() { return blockDim.x; }
DEVICE u32 grid_blocks() { return gridDim.x; }

// Opaque to the compiler, which would otherwise keep all that derives from it in registers throughout.
DEVICE u32 warp_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(thread));
  return thread;
}

DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

DEVICE u8* block_memory() {
  extern __shared__ __align__(16) u8 memory[];
  return memory;
}

// Ends the kernel and all other work of its context, whose every later call fails.
DEVICE void trap() { asm volatile("trap;"); }

DEVICE void block_sync() { __syncthreads(); }
DEVICE void warp_sync() { __syncwarp(); }
DEVICE bool warp_any(bool vote) { return __any_sync(0xffffffff, vote); }
template <class Word>
DEVICE Word warp_read(Word value, u32 thread) { return __shfl_sync(0xffffffff, value, thread); }

// A barrier among `threads` threads of the block. Returns whether any of them voted.
DEVICE bool barrier_any(u32 barrier, u32 threads, bool vote) {
  u32 result;
  asm volatile(
      "{ .reg .pred vote, any; setp.ne.u32 vote, %1, 0; barrier.red.or.pred any, %2, %3, vote; selp.u32 %0, 1, 0, any; }"
      : "=r"(result)
      : "r"(u32(vote)), "r"(barrier), "r"(threads)
      : "memory");
  return result;
}

// From Hopper on a kernel may start while the one before it on the stream still runs. It must await that one before it
// touches memory. Only a block whose peers are all running may admit the next, which could take the SMs that they need.
#if __CUDA_ARCH__ >= 900
DEVICE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void admit_successor() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEVICE void await_predecessor() {}
DEVICE void admit_successor() {}
#endif

// The forms of the accesses in access.cuh.

#define LOAD_WORD(instruction, address, value) asm volatile(instruction " %0, [%1];" : "=l"(value) : "l"(address) : "memory")
#define STORE_WORD(instruction, address, value) asm volatile(instruction " [%0], %1;" ::"l"(address), "l"(value) : "memory")
#define FENCE(instruction) asm volatile(instruction ";" ::: "memory")
#define WHEN_WANTED(instruction) "{ .reg .pred wanted; setp.ne.u32 wanted, %3, 0; @wanted " instruction "; }"
#define LOAD_IF(instruction, wanted, address, value) \
  asm volatile(WHEN_WANTED(instruction " {%0, %1}, [%2]") : "+l"(value.low), "+l"(value.high) : "l"(address), "r"(u32(wanted)))
#define STORE_IF(instruction, wanted, address, value) \
  asm volatile(WHEN_WANTED(instruction " [%2], {%0, %1}")::"l"(value.low), "l"(value.high), "l"(address), "r"(u32(wanted)))
#define ADD_IF(instruction, wanted, address, value) \
  asm volatile(WHEN_WANTED(instruction " [%0], %1")::"l"(address), "l"(value), "n"(0), "r"(u32(wanted)))
#define LOAD_PIECE(instruction, BYTES, wanted, address, value) \
  asm volatile(WHEN_WANTED(instruction ".u%2 %0, [%1]") : "+r"(value) : "l"(address), "n"(8 * BYTES), "r"(u32(wanted)))
#define STORE_PIECE(instruction, BYTES, wanted, address, value) \
  asm volatile(WHEN_WANTED(instruction ".u%2 [%1], %0")::"r"(value), "l"(address), "n"(8 * BYTES), "r"(u32(wanted)))

// Code for a GPU before Hopper, or from a compiler before 12.2, leaves multicast accesses out. It then fails their test at init.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
#define IN_WORDS(access) \
  "{ .reg .b32 a, b, c, d; mov.b64 {a, b}, %0; mov.b64 {c, d}, %1; " WHEN_WANTED(access) " mov.b64 %0, {a, b}; mov.b64 %1, {c, d}; }"
#define MULTICAST_IF(access, wanted, address, value) \
  asm volatile(IN_WORDS(access) : "+l"(value.low), "+l"(value.high) : "l"(address), "r"(u32(wanted)))
#define LOAD_SUM_IF(instruction, wanted, address, value) MULTICAST_IF(instruction " {a, b, c, d}, [%2]", wanted, address, value)
#define STORE_ALL_IF(instruction, wanted, address, value) MULTICAST_IF(instruction " [%2], {a, b, c, d}", wanted, address, value)
#define ALIAS_FENCE FENCE
#else
#define LOAD_SUM_IF(instruction, wanted, address, value)
#define STORE_ALL_IF(instruction, wanted, address, value)
#define ALIAS_FENCE(instruction)
#endif

// Memory that only this rank touches.

template <class T>
DEVICE T load_own(u64 address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return *pointer;
}

template <class T>
DEVICE void store_own(u64 address, T value) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  *pointer = value;
}

// Floating point. In `minimum` and `maximum` a NaN loses, and -0 is below +0.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE double as_float(u64 bits) { return __longlong_as_double(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE u64 as_bits(double value) { return __double_as_longlong(value); }
DEVICE float square_root(float value) { return __fsqrt_rn(value); }
DEVICE double square_root(double value) { return __dsqrt_rn(value); }
DEVICE float minimum(float a, float b) { return fminf(a, b); }
DEVICE double minimum(double a, double b) { return fmin(a, b); }
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE double maximum(double a, double b) { return fmax(a, b); }

// From Ampere on one instruction gives the same as `rounded`, whose code is then dropped.
DEVICE u16 to_bfloat(float value, u32 rounded) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(rounded) : "f"(value));
#endif
  return rounded;
}

DEVICE float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// From Ada on, two one-byte floats convert in one instruction. It saturates, and gives 0x7f for a NaN.
constexpr bool CONVERTS_FP8 = __CUDA_ARCH__ >= 890;

template <u32 MANTISSA>
DEVICE u32 halves_from_fp8(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e%2m%3x2 %0, %1;" : "=r"(halves) : "h"(pair), "n"(7 - MANTISSA), "n"(MANTISSA));
  return halves;
}

template <u32 MANTISSA>
DEVICE u16 to_fp8(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e%3m%4x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low), "n"(7 - MANTISSA), "n"(MANTISSA));
  return pair;
}

DEVICE u16 to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#endif

// Every access to memory that another rank or the host also uses, and to the caller's buffers.
//
// What a peer writes or reads is only ever touched at system scope: device scope would pass every test on
// one GPU and fail on eight. The mark in an instruction lets a test find it in the compiled PTX.
#pragma once

#include "ptx.cuh"

// Counters and the abort word.

DEVICE u64 load_acquire(u64 address) {
  u64 value;
  LOAD_WORD("/* peer */ ld.acquire.sys.global.u64", address, value);
  return value;
}

DEVICE u64 load_relaxed(u64 address) {
  u64 value;
  LOAD_WORD("/* peer */ ld.relaxed.sys.global.u64", address, value);
  return value;
}

// Keeps a later load behind an earlier store, which a release and an acquire do not.
DEVICE void fence() { FENCE("/* peer */ fence.sc.sys"); }
// Makes a release of every relaxed store that follows.
DEVICE void release_fence() { FENCE("/* peer */ fence.acq_rel.sys"); }

DEVICE void store_release(u64 address, u64 value) { STORE_WORD("/* peer */ st.release.sys.global.u64", address, value); }
DEVICE void store_relaxed(u64 address, u64 value) { STORE_WORD("/* peer */ st.relaxed.sys.global.u64", address, value); }

// A rank's own word. It leaves no line in the first-level cache, so it may come before `await_predecessor`.
DEVICE u64 load_uncached(u64 address) {
  u64 value;
  LOAD_WORD("ld.global.cg.u64", address, value);
  return value;
}

// What a wait stores again and again. The mark tells the emulator that this is no progress.
DEVICE void store_idly(u64 address, u64 value) { STORE_WORD("/* IDLE */ st.relaxed.sys.global.u64", address, value); }

DEVICE void add_to_own(bool wanted, u64 address, u64 value) { ADD_IF("red.relaxed.sys.global.add.u64", wanted, address, value); }

// Vectors. Each access takes its condition, so that a run of them has no branch and is in flight together.
// In a slot, each 8-byte half is atomic.

DEVICE void load_slot(bool wanted, u64 address, Vector& value) {
  LOAD_IF("/* peer */ ld.relaxed.sys.global.v2.u64", wanted, address, value);
}

DEVICE void store_slot(bool wanted, u64 address, Vector value) {
  STORE_IF("/* peer */ st.relaxed.sys.global.v2.u64", wanted, address, value);
}

// A multicast address stands for the same place on all ranks. The switch sums those places for a load, and writes them all for a store.

enum class Summand { F32, F16, Bf16 };

template <Summand TYPE>
DEVICE void load_sum(bool wanted, u64 address, Vector& value) {
  if (TYPE == Summand::F32) LOAD_SUM_IF("/* peer */ multimem.ld_reduce.relaxed.sys.global.add.v4.f32", wanted, address, value);
  if (TYPE == Summand::F16) LOAD_SUM_IF("/* peer */ multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.f16x2", wanted, address, value);
  if (TYPE == Summand::Bf16) LOAD_SUM_IF("/* peer */ multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2", wanted, address, value);
}

DEVICE void store_all(bool wanted, u64 address, Vector value) {
  STORE_ALL_IF("/* peer */ multimem.st.relaxed.sys.global.v4.f32", wanted, address, value);
}

// Accesses to one place by its own address and by a multicast one are ordered only with this between them.
DEVICE void alias_fence() { ALIAS_FENCE("fence.proxy.alias"); }

// The caller's buffers are touched once, so they leave the cache first and the slots stay in it.

DEVICE void load_buffer(bool wanted, u64 address, Vector& value) { LOAD_IF("ld.global.cs.v2.u64", wanted, address, value); }
DEVICE void store_buffer(bool wanted, u64 address, Vector value) { STORE_IF("st.global.cs.v2.u64", wanted, address, value); }

template <int BYTES>
DEVICE u32 load_piece(bool wanted, u64 address) {
  u32 value = 0;
  LOAD_PIECE("ld.global.cs", BYTES, wanted, address, value);
  return value;
}

template <int BYTES>
DEVICE void store_piece(bool wanted, u64 address, u32 value) { STORE_PIECE("st.global.cs", BYTES, wanted, address, value); }

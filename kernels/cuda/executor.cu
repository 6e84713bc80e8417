// The GPU executor. It runs whatever plans the host encodes, and knows no algorithm.
//
// A launch holds tasks. A task is one rank's plan bound to buffers, and is run on several lanes at once,
// each by a team of warps. Lane `l` takes tiles `l`, `l + lanes`, ... and talks only to lane `l` of its
// peers. A team that has several tasks runs them in order.

#include "step.cuh"

// The element type of kernels that only move bytes.
struct Bytes;
template <class Element>
constexpr bool FOLDS = true;
template <>
constexpr bool FOLDS<Bytes> = false;

struct Team {
  u32 barrier, threads, thread;
  OpenPort* ports;

  DEVICE bool sync_any(bool vote) const { return barrier_any(barrier, threads, vote); }
};

// Deals a step's pieces to the team's warps. `turn` is the number of pieces before this warp's next one,
// and carries over between steps, so that the many short steps of a stage run side by side.
template <class Wire, u32 UNITS, class Move>
DEVICE bool deal(const Task& task, const Team& team, Step step, u64 offset, int bytes, u32& turn, Move move) {
  constexpr int PIECE_BYTES = UNITS * Wire::PAYLOAD;
  const u32 pieces = u32(bytes + PIECE_BYTES - 1) / PIECE_BYTES;
#pragma unroll 1
  for (; turn < pieces; turn += team.threads / WARP_THREADS) {
    const int start = turn * PIECE_BYTES;
    const int length = bytes - start < PIECE_BYTES ? bytes - start : PIECE_BYTES;
    if (!move(Piece<Wire, UNITS>{task, team.ports, step, offset + start, turn * UNITS * UNIT_BYTES, length})) return false;
  }
  turn -= pieces;
  return true;
}

// Runs one step on the tile that starts at `offset` in each chunk.
template <class Element, class Wire>
DEVICE bool run_step(const Task& task, const Team& team, Step step, u64 offset, u32& turn) {
  const i64 to_limit = task.limit - step.chunk() * task.stride;
  const i64 left = (to_limit < i64(task.stride) ? to_limit : i64(task.stride)) - i64(offset);
  const int bytes = left < 0 ? 0 : left < task.tile ? int(left) : int(task.tile);

  if constexpr (FOLDS<Element>) {
    if (step.action() != Action::Copy || task.scaling >= Scaling::Immediate) {
      // Narrow elements widen, so fewer of them fit in registers.
      constexpr u32 UNITS = sizeof(typename Element::Stored) < 4 ? 1 : Wire::FOLD_UNITS;
      return deal<Wire, UNITS>(task, team, step, offset, bytes, turn,
                               [](const auto& piece) { return piece.template fold<Element>(); });
    }
  }
  return deal<Wire, Wire::COPY_UNITS>(task, team, step, offset, bytes, turn, [](const auto& piece) { return piece.copy(); });
}

// Runs the plan on one tile. Returns false, on all threads of the team, if any of them had to stop.
template <class Element, class Wire>
DEVICE bool run_tile(const Task& task, const Team& team, const u32* plan, u64 offset, bool stopped) {
  const u32 mask_words = (task.port_count + 31) / 32;
#pragma unroll 1
  for (u32 steps; (steps = *plan++) != 0;) {
    const bool used = team.thread < task.port_count && plan[team.thread / 32] >> team.thread % 32 & 1;
    plan += mask_words;
    if (team.sync_any(stopped || (used && !acquire_slot<Wire>(team.ports[team.thread], task)))) return false;

#pragma unroll 1
    for (u32 turn = team.thread / WARP_THREADS; steps > 0 && !stopped; steps--) {
      const Step step(plan);
      stopped = !run_step<Element, Wire>(task, team, step, offset, turn);
      plan = step.end();
    }

    if (team.sync_any(stopped)) return false;
    if (used) release_slot<Wire>(team.ports[team.thread]);
  }
  return true;
}

// The counts of a lane's ports live in device memory between launches, because a graph freezes arguments.
// An aborted lane marks them broken, so that no later call passes its data off as the missing message.
template <class Element, class Wire>
DEVICE void run_lane(const Task& task, const Team& team, const u32* plan, u32 lane) {
  const bool has_port = team.thread < task.port_count;
  const auto home = [&] { return task.ports + (lane * task.port_pitch + team.thread) * sizeof(Port); };
  bool stopped = false;
  if (has_port) {
    const Port port = load_own<Port>(home());
    team.ports[team.thread].port = port;
    stopped = port.count == BROKEN;
  }

  u64 offset = u64(lane) * task.tile;
  do {
    stopped = !run_tile<Element, Wire>(task, team, plan, offset, stopped);
    offset += u64(task.lanes) * task.tile;
  } while (offset < task.stride && !stopped);

  if (has_port) {
    const Port& port = team.ports[team.thread].port;
    store_own(home(), Vector{stopped ? BROKEN : port.count, port.seen});
  }
}

template <class Element>
DEVICE void run(const Launch& launch) {
  u32* const image = reinterpret_cast<u32*>(block_memory());
#pragma unroll 1
  for (u32 word = thread_index(); word < launch.words; word += block_threads()) {
    image[word] = launch.uploaded ? load_own<u32>(launch.uploaded + 4 * word) : launch.image[word];
  }
  block_sync();

  const u32 threads = 1 << launch.team_shift, in_block = thread_index() >> launch.team_shift;
  OpenPort* const ports = reinterpret_cast<OpenPort*>(image + launch.words) + in_block * launch.team_ports;
  const Team team{in_block, threads, thread_index() & (threads - 1), ports};
  // Neighbouring teams lie in different blocks, so that a task's lanes spread over the multiprocessors.
  const u32 team_index = in_block * grid_blocks() + block_index();

#pragma unroll 1
  for (u32 index = 0; index < launch.tasks; index++) {
    const Task& task = reinterpret_cast<const Task*>(image)[index];
    const u32 lane = team_index - task.first_team;
    if (lane >= task.lanes) continue;
    const u32* plan = image + task.plan;
    if (task.protocol == Protocol::Ll) {
      run_lane<Element, Ll>(task, team, plan, lane);
    } else if (task.protocol == Protocol::Ll128) {
      run_lane<Element, Ll128>(task, team, plan, lane);
    } else {
      run_lane<Element, Simple>(task, team, plan, lane);
    }
  }
}

#define EXECUTOR(name, ...) \
  KERNEL(BLOCK_THREADS) allfold_##name(PARAMETER Launch launch) { run<__VA_ARGS__>(launch); }

EXECUTOR(bytes, Bytes)
EXECUTOR(int8, Integer<u8, u32>)
EXECUTOR(int32, Integer<u32, u32>)
EXECUTOR(int64, Integer<u64, u64>)
EXECUTOR(f16, Float<Half>)
EXECUTOR(f32, Float<Ieee<u32, float>>)
EXECUTOR(f64, Float<Ieee<u64, double>>)
EXECUTOR(bf16, Float<Bfloat>)
EXECUTOR(e4m3, Float<Float8<3>>)
EXECUTOR(e5m2, Float<Float8<2>>)

// Carries part of an image that is too long for one launch's arguments. Being a kernel, it is ordered
// by the stream and kept by a graph, with no host buffer whose life we would have to track.
KERNEL(BLOCK_THREADS) allfold_upload(PARAMETER Upload upload) {
  for (u32 word = thread_index(); word < upload.words; word += block_threads()) {
    store_own(upload.target + 4 * word, upload.image[word]);
  }
}

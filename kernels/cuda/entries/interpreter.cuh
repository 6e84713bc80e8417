// Runs whatever plans the host encodes.
//
// A launch holds tasks. A task is one rank's plan bound to buffers, and is run on several channels at once, each by a team
// of warps. Channel `c` takes slices `c`, `c + channels`, ... and talks only to channel `c` of its peers. A team that has
// several tasks runs them in order.
#pragma once

#include "../protocols/multicast.cuh"
#include "../protocols/step.cuh"
#include "offers.cuh"
#include "scratch.cuh"

// One warp's piece of a step, whose sources are taken `FAN` at a time. Returns false if aborted.
template <class Element, class Format, u32 UNITS, u32 FAN, bool ALIGNED>
DEVICE bool run_piece(const Task& task, Stage stage, Operands operands, const Location* at, Span span) {
  using Piece = Step<Format, UNITS, FAN>;
  const auto converge = [] { if (std::is_same_v<Format, Ll128>) warp_sync(); };
  const auto slot = [&](const Location& it) { return Slot{it.address, Format::flags(it.flag), span}; };
  const auto visit_at = [&](auto visit, u32 i, const Location& it) {
    if constexpr (MULTICASTS<Element>) {
      if (it.flag == IS_MULTICAST) return visit(i, Multicast<Element::SUMMAND>{slot(it)});
    }
    if (it.flag != 0) visit(i, slot(it));
    else visit(i, Buffer<ALIGNED>{it.address, span});
  };
  const auto each_source = [&](u32 first, auto visit) {
#pragma unroll
    for (u32 i = 0; i < FAN; i++) {
      if (i > 0 && first + i >= operands.sources()) break;
      visit(i, first + i);
    }
  };
  const auto receive = [&](Piece& piece, u32 first) {
    const auto sources = [&](auto visit) {
      converge();
      each_source(first, [&](u32 i, u32 index) { visit_at(visit, i, at[index]); });
    };
    const auto slots = [&](auto visit) {
      each_source(first, [&](u32 i, u32 index) { if (at[index].flag != 0) visit(i, slot(at[index])); });
    };
    return piece.receive(sources, slots, [&, spin = Spin()](u32) mutable { return spin.warp_is_aborted(task) ? Poll::Stop : Poll::Again; });
  };

  Piece result;
  if constexpr (REDUCES<Element>) {
    const auto operand = [&](u32 index) { return stage.operand(operands.first() + index); };
    Reduction<Element, typename Piece::Data> reduction(task);
#pragma unroll 1
    for (u32 first = 0; first < operands.sources(); first += FAN) {
      Piece piece;
      if (!receive(piece, first)) return false;
      each_source(first, [&](u32 i, u32 index) {
        const bool scales = !ALIGNED && task.scaling >= Scaling::Immediate && operand(index).place() == Place::Input;
#pragma unroll
        for (u32 v = 0; v < Piece::Data::VECTORS; v++) {
          if (scales) piece.at[i].payload(v) = premultiply<Element>(piece.at[i].payload(v), task);
        }
      });
      reduction.take([&](u32 v, auto take) {
        each_source(first, [&](u32 i, u32 index) { take(piece.at[i].payload(v), operand(index).is_partial()); });
      });
    }
    reduction.store(result.at[0], stage.action() == Action::Finish);
  } else if (!receive(result, 0)) {
    return false;
  }
  result.broadcast([&, source = at[0].address](auto visit) {
#pragma unroll 1
    for (u32 i = 0; i < operands.destinations(); i++) {
      const Location it = at[operands.sources() + i];
      converge();
      if (!std::is_same_v<Element, Bytes> || it.address != source) visit_at(visit, 0, it);
    }
  });
  return true;
}

// Deals the pieces of a stage's steps to the team's warps, the first piece of every step first. They lie `from` one byte of the slice `to` another.
template <class Element, class Format, u32 UNITS, u32 FAN, bool ALIGNED>
DEVICE bool run_pieces(const Task& task, const Team& team, Stage stage, u32 from, u32 to) {
  constexpr int BYTES = UNITS * Format::PAYLOAD;
  const u32 pieces = stage.steps() * ((to + BYTES - 1) / BYTES);
#pragma unroll 1
  for (u32 piece = stage.steps() * (from / BYTES) + team.thread / WARP_THREADS; piece < pieces; piece += team.threads / WARP_THREADS) {
    const u32 number = stage.over_steps(piece);
    const Operands operands = stage.step(piece - number * stage.steps());
    const Location* const at = team.locations + operands.first();
    const int left = at[0].bytes - int(number * BYTES);
    const bool is_in_place = std::is_same_v<Element, Bytes> && operands.destinations() == 1 && at[0].address == at[1].address;
    if (left <= 0 || is_in_place) continue;
    const Span span{warp_thread(), number * UNITS, lesser<int>(left, BYTES)};
    if (!run_piece<Element, Format, UNITS, FAN, ALIGNED>(task, stage, operands, at, span)) return false;
  }
  return true;
}

// Picks the instance that keeps the most loads in flight for the stage's shape.
template <class Element, class Format, bool ALIGNED>
DEVICE bool run_steps(const Task& task, const Team& team, Stage stage, u32 from, u32 to) {
  if (from == to) return true;
  if constexpr (REDUCES<Element>) {
    constexpr bool FEW = !ALIGNED || IS_NARROW<Element>;
    if (stage.action() != Action::Copy || task.scaling >= Scaling::Immediate) {
      if constexpr (!FEW && !Format::FLAGGED) {
        if (stage.is_wide() && !stage.is_very_wide()) return run_pieces<Element, Format, 2, 4, true>(task, team, stage, from, to);
      }
      if (!FEW && stage.is_wide()) return run_pieces<Element, Format, 1, FEW ? 2 : Format::WIDE_FAN, ALIGNED>(task, team, stage, from, to);
      return run_pieces<Element, Format, FEW ? 1 : Format::PAIR_UNITS, 2, ALIGNED>(task, team, stage, from, to);
    }
  }
  if constexpr (MULTICASTS<Element>) {
    if (stage.step(0).sources() > 1) return run_pieces<SwitchedSum<Element::SUMMAND>, Format, ALIGNED ? 2 : 1, 2, ALIGNED>(task, team, stage, from, to);
  }
  using Moved = std::conditional_t<MULTICASTS<Element>, Element, Bytes>;
  return run_pieces<Moved, Format, ALIGNED ? Format::COPY_UNITS : Format::PAIR_UNITS, 1, ALIGNED>(task, team, stage, from, to);
}

// Runs a stage on the slice that starts at `offset` in each chunk. Returns false, on all threads of the team, if any had to stop.
template <class Element, class Format>
DEVICE bool run_stage(const Task& task, const Team& team, Stage stage, u32 round, u32 chunks, u64 offset) {
  const auto direct_link = [&](Operand operand) {
    return !Format::FLAGGED && operand.place() == Place::Direct && team.links[operand.link()].mapped != 0;
  };
  // Only the closing barrier is left, and the peers' offers have shown that they run.
  if (!Format::FLAGGED && !MULTICASTS<Element> && stage.steps() == 0 && task.trade & HEARS) admit_successor();
  // A thread finds each operand's address, so the warps that move data only look it up.
  bool stopped = false;
  team.each(stage.operands(), [&](u32 index) {
    const Operand operand = stage.operand(index);
    Link& link = team.links[operand.link()];
    const u32 chunk = operand.chunk(round, chunks);
    const u64 buffer = operand.place() == Place::Input ? task.input : operand.place() < Place::Peer ? task.output : link.mapped;
    Location location{buffer + chunk * task.stride + offset, 0, 0, slice_bytes(task, chunk, offset, task.slice)};
    if (MULTICASTS<Element> && operand.place() == Place::Peer) locate_multicast(task, link, chunk, location);
    if (operand.is_link()) {
      // One look at a peer's op tag is enough.
      const u64 slot = acquire_slot<Format>(link, task, offset == 0 && (link.end != End::Receiver || (operand.opens_link() && round == 0)));
      const bool is_slot = !direct_link(operand), is_plain = Format::FLAGGED && !has_flags<Format>(link);
      location = {is_slot ? slot : location.address, is_slot && !is_plain ? link.count : 0, link.count, location.bytes};
      stopped |= slot == 0;
    }
    team.locations[index] = location;
  });
  if (team.sync_any(stopped)) return false;
  if (MULTICASTS<Element>) alias_fence();

  // Nothing waits while it counts as a writer of a peer's window.
  const auto guard = [&](u32 index) { return direct_link(stage.operand(index)) ? team.links[stage.operand(index).link()].guard : 0; };
  const bool guards = !Format::FLAGGED && task.offers != 0 && stage.sends_directly();
  if (guards && !team.passes_guards(task, stage.operands(), guard)) return false;
  constexpr u32 LARGEST_PIECE = Format::COPY_UNITS * Format::PAYLOAD;
  const u64 left = task.aligned - lesser<u64>(offset, task.aligned);
  const u32 aligned = left >= task.slice ? task.slice : u32(left) / LARGEST_PIECE * LARGEST_PIECE;
  const bool has_run = run_steps<Element, Format, true>(task, team, stage, 0, aligned) &&
                       run_steps<Element, Format, false>(task, team, stage, aligned, task.slice);
  if (team.sync_any(!has_run)) return false;

  team.each(stage.operands(), [&](u32 index) {
    const Operand operand = stage.operand(index);
    if (operand.is_link()) release_slot<Format>(team.links[operand.link()], task, team.locations[index].count, team.locations[index].bytes, offset);
    if (guards) end_writes(guard(index));
  });
  return true;
}

// An empty call still has one slice.
template <class Element, class Format>
DEVICE bool run_slices(const Task& task, const Team& team, Program program, u32 channel) {
  u64 offset = u64(channel) * task.slice;
  do {
    const auto run = [&](Stage stage, u32 round) { return run_stage<Element, Format>(task, team, stage, round, program.chunks(), offset); };
    if (!program.each_stage(run)) return false;
    offset += u64(task.channels) * task.slice;
  } while (offset < task.span);
  return true;
}

template <class Element>
DEVICE void run_channel(const Task& task, const Team& team, const u32* image, u32 channel) {
  const Program program{image + task.program};
  Course course = team.load_links(task, program, channel) ? Course::Copies : Course::Aborts;
  if (course == Course::Copies && task.trade & (ANNOUNCES | HEARS)) {
    course = trade_offers(task, team, program, *reinterpret_cast<const Offers*>(image + task.offers), channel);
  } else if (MULTICASTS<Element>) {
    find_scratch(team, *reinterpret_cast<const Offers*>(image + task.offers), channel);
  }
  bool has_run;
  if constexpr (MULTICASTS<Element>) {
    has_run = course >= Course::Ends ? course == Course::Ends : run_slices<Element, Simple>(task, team, program, channel);
  } else {
    has_run = course >= Course::Ends             ? course == Course::Ends
              : task.protocol == Protocol::Ll    ? run_slices<Element, Ll>(task, team, program, channel)
              : task.protocol == Protocol::Ll128 ? run_slices<Element, Ll128>(task, team, program, channel)
                                                 : run_slices<Element, Simple>(task, team, program, channel);
  }
  team.store_links(task, program, channel, !has_run);
  add_to_own(has_run && course == Course::Maps && (channel | team.thread) == 0, task.state + offsetof(CommState, mapped_calls), 1);
}

template <class Element>
DEVICE void interpret(const Launch& launch) {
  if (launch.waits_for_no_peer) admit_successor();
  if (launch.uploaded) await_predecessor();
  u32* const image = reinterpret_cast<u32*>(block_memory());
#pragma unroll 1
  for (u32 word = thread_index(); word < launch.words; word += block_threads()) {
    image[word] = launch.uploaded ? load_own<u32>(launch.uploaded + 4 * word) : launch.image[word];
  }
  block_sync();
  await_predecessor();

  const u32 threads = 1 << launch.team_shift, in_block = thread_index() >> launch.team_shift;
  Link* const links = reinterpret_cast<Link*>(block_memory() + 4 * launch.words + in_block * launch.team_bytes);
  // Neighbouring teams lie in different blocks, so that a task's channels spread over the SMs.
  const u32 team_index = in_block * grid_blocks() + block_index();

  // All tasks count as started at once, so a task that is not counted cannot start until the launch has ended.
  const Task* const tasks = reinterpret_cast<const Task*>(image);
  const u32 from_last = block_threads() - 1 - thread_index();
  if (block_index() == 0 && from_last < launch.tasks) count_tasks(tasks, from_last, launch.tasks);

  bool has_run = false;
#pragma unroll 1
  for (u32 index = 0; index < launch.tasks; index++) {
    const Task& task = tasks[index];
    u32 channel = team_index - task.first_team;
    if (channel >= task.teams) continue;
    // A zero-copy task that trades no offers ends what an earlier one has begun, if that has done the call.
    if (task.role == Role::Fallback ? is_done(task) : task.trade == ZERO_COPY && !is_done(task)) continue;
    Location* const locations = reinterpret_cast<Location*>(links + Program{image + task.program}.links());
    const Team team{in_block, threads, thread_index() & (threads - 1), links, locations};
    const bool puts = !REDUCES<Element> && task.role == Role::Put;
    if (puts && !team.passes_guards(task, 1, [&](u32) { return task.scalar; })) continue;
#pragma unroll 1
    for (; channel < task.channels; channel += task.teams, has_run = true) {
      // The channel before must be done with the team's links.
      if (has_run) team.sync_any(false);
      run_channel<Element>(task, team, image, channel);
    }
    if (puts && team.thread == 0) {
      release_fence();
      end_writes(task.scalar);
    }
  }
}

// The cost model of the Hopper implicit-GEMM kernel. See plan/cost.hpp.
#include <algorithm>

#include "kernels/gemm/sm90/schedule.hpp"
#include "plan/cost.hpp"

namespace onnxfuse::sm90 {
namespace {

// One block's part of one tile.
struct TileWork {
  double copies, steps;
  double input_bytes, streamed_weight_bytes;
  double products, loads, prologue, epilogue;  // in clocks
};

// A row that starts or ends inside a 32-byte sector is slower to fetch.
bool straddles(const ConvProblem& problem) {
  return (problem.input_pitch() | problem.group_channels()) * size_of(problem.types.weights) % 32 !=
         0;
}

TileWork tile_work(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
                   const Step* shortcut) {
  TileWork work{.copies = double(ceil_div(plan.copies, variant.split))};
  work.steps = std::min<double>(work.copies * plan.steps_per_copy, plan.steps);
  const double share = work.steps / plan.steps;
  const double rows = work.copies * plan.phases * plan.copy_rows;
  work.input_bytes = rows * plan.row_bytes;
  work.streamed_weight_bytes = plan.resident_weights ? 0 : work.steps * plan.weight_stage_bytes;

  const auto spans = [&](int64_t channels) {
    return ceil_div<int64_t>(channels * size_of(problem.types.weights), 32);
  };
  const double products =
      (problem.transposed ? 1 : problem.taps()) * spans(problem.group_channels()) +
      (shortcut ? spans(shortcut->layer.channels) : 0);
  // The narrowest products wait for their rows from shared memory.
  work.products = products * share * variant.tile_rows() / 64 *
                  (0.189 * std::max(variant.columns, 40) + (variant.prologue ? 0 : 5.0));
  const double weight_rows = work.streamed_weight_bytes / plan.row_bytes;
  work.loads = rows * (plan.rank ? 0.98 : 0.42) +
               straddles(problem) * (0.3 * rows + 2 * weight_rows) +
               1.1e-4 * (work.input_bytes + work.streamed_weight_bytes);
  work.prologue = work.copies * (!variant.prologue ? 0 : problem.prologue.gate ? 171 : 321);
  const Epilogue& epilogue = problem.epilogue;
  work.epilogue = variant.sums() *
                  (16.8 + 3.2 * !epilogue.first.is_clamp() +
                   6.0 * (epilogue.first.kind == ActivationKind::kGelu) +
                   5.3 * (epilogue.residual != Residual::kNone) + 25.4 * !epilogue.is_common());
  return work;
}

// The longest chain of tiles through one warpgroup, plus the load on the busiest multiprocessor.
double clocks(const Variant& variant, const Schedule& plan, const TileWork& work,
              const Device& device) {
  const int shares = plan.tiles * variant.split, turns = ceil_div(shares, plan.blocks);
  const int rounds = std::max(ceil_div(shares, device.multiprocessors), turns);
  // A short ring exposes the latency of its loads.
  const double input_waits =
      plan.input_stages < work.copies * turns ? 830 * work.copies / plan.input_stages : 0;
  const double weight_waits = plan.resident_weights ? 0 : 974 * work.steps / plan.weight_stages;
  const double issue =
      129 * work.steps + (plan.halo_axes == 1 ? 66 : 43) * work.copies + work.prologue;
  const double main_loop =
      cost::overlapped(issue, work.products, work.loads, input_waits, weight_waits);

  const bool alternates = variant.consumers == Consumers::kPingPong;
  const double chain = ceil_div(turns, 1 + alternates) * (main_loop + work.epilogue + 964) +
                       (alternates && turns % 2 == 0 ? 0.56 * main_loop : 0);
  const double arithmetic =
      variant.tile_rows() / variant.rows * (0.57 * work.epilogue + 0.48 * work.prologue);
  const double busy = rounds * cost::overlapped(work.products, work.loads, arithmetic);
  // Large clusters cannot fill every multiprocessor, so the last ones wait.
  const bool waits =
      variant.split > 2 && plan.blocks * 11 > device.multiprocessors * 10 * variant.blocks_per_sm;
  return (chain + busy) * (waits ? 1.73 : 1);
}

// Starting and finishing. The more of a multiprocessor it takes, the less overlaps its neighbours.
double overhead(const Variant& variant, const Schedule& plan, double load) {
  const double registers =
      (128 * variant.warpgroups() + 64) * (variant.is_light() ? 96 : 168) / 65536.0;
  const double shared = plan.shared_bytes / (228 * 1024.0);
  const double exchange = variant.split * (0.0245 + 0.055 * load * load) + 0.0155 * variant.sums();
  return 0.5 + 1.5 * std::min(load * std::max(registers, shared), 1.0) + 0.24 * load +
         0.05 * shared + 0.07 * (variant.warpgroups() - 1) + 0.13 * variant.prologue +
         2.6e-5 * plan.phases * plan.copy_rows * plan.row_bytes +
         (variant.split > 1 ? exchange : 0);
}

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing) {
  const ConvProblem problem = whole_sum(block);
  const Device& device = pricing.device;
  const TileWork work = tile_work(variant, plan, problem, shortcut_of(block));
  const double load = double(plan.blocks) / device.multiprocessors;
  // A row of weights across two cache lines takes two requests, which shows in a long stream.
  const bool splits_lines =
      !variant.halo && plan.tiles > 2 * device.multiprocessors &&
      problem.group_channels() * size_of(problem.types.weights) % plan.row_bytes != 0;
  const double l2 = 1e-7 * plan.tiles * variant.split *
                    ((straddles(problem) ? 2.3 : 1) * work.input_bytes +
                     (splits_lines ? 0.9 : 0.43) * work.streamed_weight_bytes);
  // Blocks that fetch the same straddling weights queue for them.
  const double queue = straddles(problem) * 2.2e-3 * work.steps * plan.blocks / plan.tiles_n;
  // Narrow tiles write parts of lines, and few blocks cannot keep the memory busy.
  const bool ragged = problem.output_pitch() * size_of(problem.types.weights) % 64 != 0;
  const double narrowness =
      plan.tiles_n > 1 ? 64.0 / std::min<int>(variant.columns * size_of(problem.types.weights), 256)
                       : 0;
  const double partial_lines = (!ragged ? 0.18 : problem.groups > 1 ? 0.7 : 2.5) * narrowness;
  // Many rows in flight push out of L2 those that their neighbours are about to read.
  const bool streams = problem.taps() > 1 && block.bytes() > 4.0 * device.l2_bytes;
  const double evictions =
      streams * 0.1 * std::log2(variant.tile_rows() * variant.blocks_per_sm / 64.0);
  const double memory = cost::memory(block, pricing) * (0.75 + partial_lines + evictions) *
                        (1 + 1.6 * std::max(1 - load, 0.0));
  return overhead(variant, plan, load) + queue +
         cost::overlapped(clocks(variant, plan, work, device) / cost::kClocksPerMicrosecond, l2,
                          memory);
}

}  // namespace onnxfuse::sm90

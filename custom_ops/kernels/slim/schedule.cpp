// The host side of the slim 1x1 kernel.
#include <algorithm>

#include "core/error.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/slim/params.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::slim {
namespace {

constexpr int kLargestTeam = 16;
constexpr int kBlockWarps = 8;  // unless one team has more
// On Hopper a plain layer with more weights than this, and more warps to a multiprocessor, is as
// quick alone. But inside a network it leaves its neighbours no room to load their weights early.
constexpr int kFewWeights = 128 * 1024, kFewWarps = 6;

std::optional<Schedule> schedule(const Instance& instance, const Block& block,
                                 const Device& device) {
  const ConvProblem& problem = block.layer();
  const int team = int(ceil_div<int64_t>(problem.channels, instance.units * kUnit));
  // Where a warp with fewer units would do as much, it is left to that one.
  const bool has_spare_unit = team * (instance.units - 1) * kUnit >= problem.channels;
  if (!problem.is_pointwise() || (problem.channels | problem.filters) % 8 || team > kLargestTeam ||
      has_spare_unit || !problem.prologue.activation.is_clamp() ||
      (instance.affine && !problem.prologue.any()))
    return {};
  Params p{.clamp = Clamp(problem.prologue.activation),
           .channels = int(problem.channels),
           .pitch = int(problem.input_pitch()),
           .area = int(problem.prologue.gate ? problem.input_area() : problem.input_pixels()),
           .groups = Divisor(ceil_div<int64_t>(problem.filters, kGroup)),
           .team = Divisor(team),
           .constant_weights = problem.constant_weights};
  p.area_tiles = Divisor(ceil_div(p.area, kTilePixels));
  p.tiles = int(problem.input_pixels() / p.area * p.area_tiles.value());
  const int groups = p.groups.value();
  if (family_of(device) == Family::kSm90 && !problem.prologue.any() &&
      problem.channels * problem.filters > kFewWeights &&
      1.0 * p.tiles * groups * team > kFewWarps * device.multiprocessors)
    return {};
  const int64_t share = ceil_div<int64_t>(int64_t{p.tiles} * groups, device.multiprocessors);
  p.teams = int(std::clamp<int64_t>(kBlockWarps / team, 1, share));
  const int warps = team * p.teams;
  const int resident = std::min(warps_per_sm(instance.units) / warps,
                                device.blocks_that_fit(team > 1 ? 2 * warps * kPartBytes : 0));
  if (resident == 0) return {};
  const int turns = ceil_div(p.tiles, p.teams);
  const int per_group =
      ceil_div(turns, ceil_div(turns, std::max(1, resident * device.multiprocessors / groups)));
  p.tile_step = per_group * p.teams;
  return Schedule{p, per_group * groups};
}

void run(const Instance& instance, Schedule& plan, const Block& block, const Queue& queue) {
  using enum Operand;
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  Params& p = plan.params;
  p.input = buffers.get(kX), p.weights = buffers.get(kW), p.gate = buffers.get(kInputGate);
  p.scale = buffers.get<float>(kInputScale), p.shift = buffers.get<float>(kInputShift);
  p.out = OutputStage(problem, buffers), p.backwards = !last_launch_went_backwards;
  const int warps = p.team.value() * p.teams;
  launch(instance.function,
         {dim3(plan.blocks), dim3(32 * warps), p.team.value() > 1 ? 2 * warps * kPartBytes : 0, 1,
          p.backwards != 0, true},
         queue.device, queue.stream, p);
}

}  // namespace

void add_instance(KernelTable& table, const Instance& instance) {
  using enum Feature;
  const Features prologue =
      instance.affine ? Features{kInputAffine, kInputActivation} : Features{kInputGate};
  const Features features = kCommonEpilogue | prologue | Features{on_tensor_cores(instance.type),
                                                                  kVariableWeights,
                                                                  kInputRange,
                                                                  kDepth,
                                                                  kResidual,
                                                                  kResidualRange};
  table.add({join_text("slim_", name_of(instance.type), "_16x", kGroup, "x", instance.units * kUnit,
                       instance.affine ? "_prologue" : ""),
             mma_for(instance.type),
             {{{features}}}},
            instance, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::slim

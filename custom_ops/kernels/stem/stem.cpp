#include <algorithm>

#include "core/error.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/stem/stem.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::stem {
namespace {

bool accepts(const Variant& variant, const ConvProblem& problem) {
  return Source::fits(problem) && problem.channels <= 16 && problem.taps() <= 4096 &&
         problem.filters * size_of(problem.types.weights) % 16 == 0 && problem.filters <= 4096 &&
         (variant.columns == 32 || problem.filters > variant.columns / 2);
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  if (!accepts(variant, problem)) return {};
  const int samples = block.makes_norm() ? int(problem.batch) : 1;
  if (samples > 65535) return {};
  Schedule plan{};
  Params& p = plan.params;
  const auto& [depth, height, width] = problem.axes;
  p.source = Source(problem), p.channels = int(problem.channels);
  p.constant_weights = problem.constant_weights;
  p.planes = ceil_div(p.channels * size_of(problem.types.weights), 4);
  p.words = int(problem.taps()) * p.planes, p.products = ceil_div(p.words, 8);

  // Tiles are 16 wide, or wider where the output is too low to fill them.
  for (p.width_shift = 4; (variant.rows >> p.width_shift) >= 2 * height.output;) ++p.width_shift;
  const int columns = 1 << p.width_shift, rows = variant.rows / columns;
  const auto reach = [](const Axis& axis, int outputs) {
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
  };
  if (double(reach(width, columns)) * reach(height, rows) * depth.kernel * p.planes > 1 << 16)
    return {};
  p.tile_width = Divisor(reach(width, columns)), p.tile_height = Divisor(reach(height, rows));
  p.plane_words = p.tile_width.value() * p.tile_height.value() * int(depth.kernel);
  p.lines = p.tile_width.value() + p.tile_height.value() * int(depth.kernel);
  p.tiles_x = Divisor(ceil_div(int(width.output), columns));
  p.tiles_y = Divisor(ceil_div(int(height.output), rows));
  p.tiles = p.tiles_x.value() * p.tiles_y.value() * int(depth.output * problem.batch / samples);

  plan.shared_bytes =
      p.products * (variant.columns + 1) * 32 + (p.lines + p.planes * p.plane_words) * 4;
  plan.blocks_per_sm = std::min(variant.blocks_per_sm, device.blocks_that_fit(plan.shared_bytes));
  if (plan.blocks_per_sm == 0) return {};
  const int tiles_n = ceil_div(int(problem.filters), variant.columns);
  const int slots = std::max(1, device.multiprocessors * plan.blocks_per_sm / tiles_n / samples);
  plan.grid = dim3(std::min(p.tiles, slots), tiles_n, samples);
  plan.parts = block.makes_norm() * plan.grid.x * kThreads / 32;
  plan.workspace_bytes = problem.batch * problem.filters * plan.parts * sizeof(PartialSums);
  return plan;
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  Params& p = plan.params;
  p.out = OutputStage(problem, buffers), p.source.data = buffers.get(Operand::kX),
  p.weights = buffers.get(Operand::kW);
  if (plan.parts) p.partials = static_cast<PartialSums*>(queue.workspace);
  launch(variant.function, {plan.grid, dim3(kThreads), plan.shared_bytes}, queue.device,
         queue.stream, p);
  if (plan.parts)
    finish_norm(statistics_of(block.steps.back()), {p.partials, plan.parts, 1}, queue.device,
                queue.stream);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  const Features sum =
      kUserInput | kPlanarWindow | kEveryPadding |
      Features{on_tensor_cores(variant.type), Feature::kDepth, Feature::kVariableWeights};
  std::vector<Pattern> patterns = {{{sum | kGeneralEpilogue}}};
  if (size_of(variant.type) == 2) patterns.push_back({{sum | kCommonEpilogue}, kNormStep});
  table.add({join_text(name_of(variant.family), "_stem_", tensor_core_name_of(variant.type), "_",
                       variant.rows, "x", variant.columns),
             variant.family == Family::kSm90 ? Abilities{Ability::kWgmma} : mma_for(variant.type),
             patterns},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::stem

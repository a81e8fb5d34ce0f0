// The host side of the general implicit-GEMM kernel.
#include "kernels/device/launch.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/gemm/sm80/params.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm80 {
namespace {

bool accepts(const Variant& variant, const ConvProblem& problem) {
  double positions = problem.batch, phases = 1;
  for (const Axis& axis : problem.axes) {
    if (!can_walk(axis, problem.transposed)) return false;
    positions *= axis.output, phases *= problem.transposed ? axis.stride : 1;
  }
  const bool vectors =
      problem.aligned && problem.group_channels() * size_of(problem.types.weights) % 16 == 0;
  return vectors == variant.vectors && positions * phases < 1e15 &&
         problem.taps() * problem.group_channels() < 1 << 28;
}

Params geometry(const Variant& variant, const ConvProblem& problem) {
  Params p{};
  p.transposed = problem.transposed, p.batch = int(problem.batch),
  p.channels = int(problem.channels);
  p.group_channels = Divisor(problem.group_channels()), p.groups = Divisor(problem.groups);
  p.group_filters = int(problem.group_filters());
  p.tiles_per_group = Divisor(ceil_div(p.group_filters, variant.columns));
  p.aligned_output =
      problem.aligned && problem.group_filters() * size_of(problem.types.weights) % 16 == 0;
  p.paired_loads =
      problem.aligned && problem.group_channels() * size_of(problem.types.weights) % 4 == 0;
  p.filter_elements = problem.taps() * problem.group_channels();
  p.length = p.group_channels.value();
  for (int i = 0; i < 3; ++i) {
    p.axes[i] = walk_of(problem.axes[i], problem.transposed);
    p.length *= p.axes[i].taps.value();
  }
  return p;
}

int64_t blocks(const Variant& variant, const Params& p) {
  int64_t rows = p.batch;
  double others = double(p.groups.value()) * p.tiles_per_group.value();
  for (const AxisWalk& axis : p.axes) rows *= axis.positions.value(), others *= axis.phases.value();
  return int64_t(std::fmin(ceil_div<int64_t>(rows, variant.rows) * others, 1e18));
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  if (!accepts(variant, problem)) return {};
  const Params p = geometry(variant, problem);
  const int64_t count = blocks(variant, p);
  // An output that is not aligned passes through the stages' memory.
  const int stages = stages_on(family_of(device) == Family::kSm75);
  const int bytes =
      variant.rows * kTableRowBytes +
      std::max(stages * (variant.rows + variant.columns) * kRowBytes,
               p.aligned_output ? 0 : variant.rows * variant.columns * size_of(variant.type));
  if (count > INT32_MAX || bytes > device.shared_bytes_per_block) return {};
  return Schedule{p, int(count), bytes};
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  Params& p = plan.params;
  p.out = OutputStage(problem, buffers);
  p.input = buffers.get(Operand::kX), p.weights = buffers.get(Operand::kW);
  launch(variant.function, {dim3(plan.blocks), dim3(variant.threads), plan.shared_bytes},
         queue.device, queue.stream, p);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  using enum Feature;
  Features features =
      kPlanarWindow | kGeneralEpilogue |
      Features{on_tensor_cores(variant.type), kTransposed, kGroups, kDepth, kVariableWeights};
  features.add(kFloat32, variant.exact), features.add(kUnaligned, !variant.vectors);
  Abilities needs;
  needs.add(mma_for(variant.type), !variant.exact);
  const char* type = variant.exact ? name_of(variant.type) : tensor_core_name_of(variant.type);
  table.add({join_text("sm80_", type, "_", variant.rows, "x", variant.columns,
                       variant.vectors ? "" : "_unaligned"),
             needs,
             {{{features}}}},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::sm80

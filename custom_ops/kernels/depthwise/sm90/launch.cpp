// The host side of Hopper's tensor-core depthwise kernels: a schedule and buffers become a launch.
#include <set>

#include "core/error.hpp"
#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/device/sm90/tensor_map.hpp"
#include "kernels/epilogue/features.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

void describe_tensors(const Variant& variant, const Block& block, Schedule& plan) {
  const ConvProblem& problem = block.layer();
  Params& p = plan.params;
  const auto map = [&](const void* data, TensorAxis channels, int64_t pitch, int64_t width,
                       int64_t height, int box_width, int box_height) {
    return tiled_map(problem.types.weights, data,
                     {channels,
                      {width, pitch, box_width, p.dilation.value()},
                      {height, pitch * width, box_height, p.dilation.value()},
                      {problem.batch, pitch * width * height, 1 << p.stacked}});
  };
  const auto& [depth, height, width] = problem.axes;
  const bool expands = variant.form == Form::kExpanded;
  const Step& first = block.steps.front();
  const int slab = expands ? 32 : plan.channels;
  const TensorAxis read{first.layer.channels, 1, expands ? p.expand.row_bytes / 2 : slab};
  p.input = map(first.buffers.get(Operand::kX), read, first.layer.input_pitch(), width.input,
                height.input, p.box_width, p.box_height);
  p.output = map(block.main().buffers.output(), {problem.filters, 1, slab}, problem.output_pitch(),
                 width.output, height.output, 16 >> p.stacked, variant.rows);
  if (!expands) return;
  p.expand.weights = tiled_map(variant.type, first.buffers.get(Operand::kW),
                               {read, {problem.channels, read.size, plan.channels}});
  p.expand.bias = first.buffers.get<float>(Operand::kB);
}

// Where slabs share cache lines, their blocks must visit a pixel at about the same time, or the
// lines come from memory twice. Long-lived blocks drift apart, so there the blocks are short-lived.
void keep_slabs_together(const Variant& variant, const ConvProblem& problem, Schedule& plan) {
  constexpr int kRun = 4;
  const int long_life = 4 * variant.size;  // tiles; a larger filter takes longer to load
  Params& p = plan.params;
  const bool share_lines = p.slabs.value() > 1 && (problem.filters % 64 || plan.channels < 64);
  if (variant.form == Form::kExpanded || !share_lines || p.tiles <= long_life * p.tile_step) return;
  p.run = kRun, p.tile_step = 1;
  plan.blocks = ceil_div(p.tiles, kRun) * p.slabs.value();
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers] = block.main();
  Params& p = plan.params;
  keep_slabs_together(variant, problem, plan);
  describe_tensors(variant, block, plan);
  p.out = OutputStage(problem, buffers), p.weights = buffers.get(Operand::kW);
  p.constant_weights = block.has_constant_weights();
  p.sums = plan.gate ? static_cast<float*>(queue.workspace) : nullptr;
  p.backwards = !last_launch_went_backwards;
  launch(variant.function,
         {dim3(plan.blocks), dim3(plan.channels * 4), plan.shared_bytes, 1, p.backwards != 0, true},
         queue.device, queue.stream, p);
  if (plan.gate) sm90_excite::run(*plan.gate, block, queue);
}

std::vector<Pattern> patterns_of(const Variant& variant) {
  using enum Feature;
  const Features operands = {on_tensor_cores(variant.type), kVariableWeights};
  const Features sum = operands | Features{kInputRange, kGroups, kWindow, kStride, kZeroPadding};
  const Features alone = sum | kDilation | kGeneralEpilogue, in_block = sum | kCommonEpilogue;
  const auto with_gate = [&](Pattern pattern) {
    const Features dense = operands | Features{kBias, kActivation, kUncommonEpilogue};
    pattern.insert(pattern.end(),
                   {{operands | Features{kGroups, kWindow}, {StepKind::kMean, 1, 0, false}},
                    {dense, {.input = 1, .stored = false}},
                    {dense, {.input = 1}}});
    return pattern;
  };
  if (variant.form == Form::kRectified) return {{{alone | kInputActivation}}};
  if (variant.form != Form::kExpanded) return {{{alone}}, with_gate({{in_block}})};
  const Pattern expanded = {
      {operands | Features{kInputRange, kBias, kActivation}, {.stored = false}},
      {in_block, {.input = 1}}};
  return {expanded, with_gate(expanded)};
}

Declaration declare(const Variant& variant) {
  // The clusters are the gate's.
  Abilities needs = {Ability::kAsyncCopy, Ability::kMma, Ability::kTma, Ability::kClusters};
  needs.add(Ability::kWgmma, variant.form == Form::kExpanded);
  return {join_text("sm90_", variant.form == Form::kExpanded ? "expand_" : "",
                    variant.form == Form::kWide ? "groups16_" : "depthwise_",
                    variant.form == Form::kRectified ? "relu_" : "", name_of(variant.type), "_",
                    variant.size, "x", variant.size, "s", variant.stride, "_", variant.rows,
                    variant.stacked ? "x8x2x" : "x16x", variant.channels),
          needs, patterns_of(variant)};
}

}  // namespace

void add_variants(KernelTable& table, const Instance& instance) {
  const int most = 32 * warpgroups_per_sm(instance.size);
  for (const int channels :
       instance.form == Form::kExpanded ? std::set{32, 64, 96, most} : std::set{16, 32, 64}) {
    const Variant variant{instance, channels};
    table.add(declare(variant), variant, KernelFunctions{schedule, estimate, run});
  }
}

}  // namespace onnxfuse::sm90_depthwise

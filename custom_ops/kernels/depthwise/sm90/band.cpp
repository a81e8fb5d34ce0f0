#include <algorithm>

#include "core/error.hpp"
#include "kernels/depthwise/sm90/band.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/device/sm90/tensor_map.hpp"
#include "kernels/epilogue/features.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90_band {
namespace {

bool accepts(const Variant& variant, const ConvProblem& problem) {
  return problem.axes[1].kernel == variant.height &&
         problem.axes[2].kernel <= variant.widest_filter() && problem.groups == problem.channels &&
         problem.filters == problem.channels && problem.channels % 8 == 0;
}

// The samples of a 1-D problem are the rows of one image.
ConvProblem as_images(ConvProblem problem) {
  if (problem.axes[1] == Axis{})
    problem.axes[1] = {problem.batch, problem.batch}, problem.batch = 1;
  return problem;
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  if (!accepts(variant, block.layer())) return {};
  const ConvProblem problem = as_images(block.layer());
  const auto& [depth, height, width] = problem.axes;
  Params p{.epilogue = CommonEpilogue(problem.epilogue),
           .constant_weights = problem.constant_weights,
           .batch = int(problem.batch),
           .height = int(height.input),
           .width = int(width.input),
           .channels = int(problem.channels),
           .input_pitch = int(problem.input_pitch()),
           .filter_width = int(width.kernel),
           .pad_top = int(height.pad),
           .pad_left = int(width.pad)};
  const auto across = [&](int shift) { return ceil_div(int(width.output), kColumns >> shift); };
  const auto strips = [&](int shift) { return across(shift) * ceil_div(p.batch, 1 << shift); };
  const int slabs = ceil_div(p.channels, kChannels), teams = teams_of(variant.height);
  const auto lay_out = [&](int shift) {
    p.sample_shift = shift;
    p.box_width = (kColumns >> shift) + 4 * (variant.spans - 1);
    p.copy_bytes = (p.box_width << shift) * kStepRows * kRowBytes;
    p.stage_bytes = kStagingBytes + round_up(p.copy_bytes, 512);  // the swizzle's period
    return teams * (kStages * p.stage_bytes + kControlBytes);
  };
  // Narrow strips read more margin, so they have to save a tenth of the work, and to fit.
  int best = 0;
  for (const int shift : {1, 2})
    if (1.1 * strips(shift) < strips(best) && lay_out(shift) <= device.shared_bytes_per_block)
      best = shift;
  const int shared_bytes = lay_out(best);
  p.slabs = Divisor(slabs), p.strips_across = Divisor(across(p.sample_shift));
  p.strip_steps = Divisor(ceil_div(int(height.output), kStepRows));
  p.steps = strips(p.sample_shift) * p.strip_steps.value();
  p.team_steps = ceil_div(p.steps, std::max(1, device.multiprocessors * teams / slabs));
  return Schedule{p, ceil_div(ceil_div(p.steps, p.team_steps) * slabs, teams), shared_bytes};
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const ConvProblem problem = as_images(block.layer());
  const ConvBuffers& buffers = block.main().buffers;
  Params& p = plan.params;
  const auto map = [&](const void* data, int64_t pitch, int64_t width, int64_t height, int box) {
    return tiled_map(problem.types.weights, data,
                     {{problem.channels, 1, kChannels},
                      {width, pitch, box},
                      {height, pitch * width, kStepRows},
                      {problem.batch, pitch * width * height, 1 << p.sample_shift}});
  };
  const auto& [depth, height, width] = problem.axes;
  p.input_map =
      map(buffers.get(Operand::kX), p.input_pitch, width.input, height.input, p.box_width);
  p.output_map = map(buffers.output(), problem.output_pitch(), width.output, height.output,
                     kColumns >> p.sample_shift);
  p.input = buffers.get(Operand::kX), p.weights = buffers.get(Operand::kW);
  p.bias = buffers.get<float>(Operand::kB);
  launch(variant.function,
         {dim3(plan.blocks), dim3(128 * (teams_of(variant.height) + 1)), plan.shared_bytes},
         queue.device, queue.stream, p);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  using enum Feature;
  const Features features = kCommonEpilogue | Features{on_tensor_cores(variant.type),
                                                       kInputRange,
                                                       kGroups,
                                                       kWindow,
                                                       kZeroPadding,
                                                       kVariableWeights};
  table.add({join_text("sm90_band_", name_of(variant.type), "_", variant.height, "x",
                       variant.widest_filter()),
             {Ability::kMma, Ability::kTma, Ability::kRegisterTrading},
             {{{features}}}},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::sm90_band

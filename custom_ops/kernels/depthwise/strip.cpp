#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "kernels/depthwise/strip.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::strip {
namespace {

// The geometry, or nothing if a strip's reach does not fit in 32 bits.
std::optional<Params> plan_strips(const ConvProblem& problem, int pixels) {
  WindowAxis axes[3];
  for (int i = 2, inputs = 1, outputs = 1, taps = 1; i >= 0; --i) {
    const auto [input, output, kernel, stride, dilation, pad] = problem.axes[i];
    axes[i] = {int(input), int(kernel), int(stride), int(dilation),
               int(pad),   inputs,      outputs,     taps};
    inputs *= int(input), outputs *= int(output), taps *= int(kernel);
  }
  int order[3] = {0, 1, 2};
  std::ranges::stable_sort(order, {}, [&](int i) { return axes[i].kernel; });
  const Axis& along = problem.axes[order[2]];
  const int64_t common = std::gcd(along.stride, along.dilation);
  int64_t spacing = along.dilation / common, classes = along.stride / common;
  // Where the strips would be mostly empty, each tap is a class of its own.
  if (spacing > 1 && 2 * along.output <= pixels * spacing) spacing = 1, classes = along.kernel;
  if (4 * pixels * spacing * along.stride > 1 << 28) return {};
  const bool doubles = pixels == kShortStrip && along.stride == 2 && along.dilation == 1;
  Params p{.axes = {axes[order[0]], axes[order[1]], axes[order[2]]},
           .channel_pitch = int(problem.input_pitch()),
           .input_area = int(problem.input_area()),
           .output_area = int(problem.output_area()),
           .constant_weights = problem.constant_weights,
           .length = int(along.output),
           .classes = doubles ? 1 : int(std::min(classes, along.kernel)),
           .input_step = doubles ? 1 : int(spacing * along.stride),
           .doubles = doubles,
           .window_taps = doubles ? kFewTaps : window_taps(pixels),
           .spacing = Divisor(spacing),
           .multiplier = Divisor(problem.group_filters()),
           .taps = Divisor(problem.taps()),
           .planes = Divisor(problem.axes[order[0]].output),
           .lines = Divisor(problem.axes[order[1]].output)};
  p.window_step = int64_t{p.input_step} * p.axes[2].input_pitch * p.channel_pitch;
  const int64_t segment = pixels * spacing;
  p.strips = Divisor(along.output / segment * spacing + std::min(along.output % segment, spacing));
  p.items = int(problem.output_pixels() / along.output) * p.strips.value();
  return p;
}

// A slab is at most 256 bytes of a pixel, less if its weights would not fit, and all are alike.
int runs_per_slab(const Variant& variant, const ConvProblem& problem) {
  const int64_t runs = ceil_div<int64_t>(problem.filters, variant.run);
  const int64_t most = std::min<int64_t>(256 / size_of(problem.types.weights),
                                         kMaxSharedBytes / 4 / problem.taps()) /
                       variant.run;
  return most == 0 ? 0 : int(ceil_div(runs, ceil_div(runs, most)));
}

bool accepts(const Variant& variant, const ConvProblem& problem) {
  if (problem.group_channels() != 1 || runs_per_slab(variant, problem) == 0 ||
      problem.output_pixels() * problem.filters / variant.run > 1LL << 32)
    return false;
  return variant.run == 1 ||
         (problem.filters % variant.run == 0 && variant.shared == (problem.group_filters() > 1));
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  auto geometry = accepts(variant, problem) ? plan_strips(problem, variant.pixels) : std::nullopt;
  if (!geometry) return {};
  Params& p = *geometry;
  const int runs = runs_per_slab(variant, problem), lanes = kThreads / runs;
  const int slabs = ceil_div(int(problem.filters), runs * variant.run);
  p.slabs = Divisor(slabs), p.runs = Divisor(runs);
  // Long-lived blocks load their weights less often, and short-lived ones end more evenly.
  const int per_sm = variant.run > 1 && problem.taps() > 9 ? 2 : 16;
  const int blocks =
      std::clamp(device.multiprocessors * per_sm / slabs, 1, ceil_div(p.items, lanes));
  p.item_step = blocks * lanes;
  return Schedule{p, blocks * slabs, runs * variant.run * p.taps.value() * 4};
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  Params& p = plan.params;
  p.out = OutputStage(problem, buffers);
  p.input = buffers.get(Operand::kX), p.weights = buffers.get(Operand::kW);
  launch(variant.function, {dim3(plan.blocks), dim3(kThreads), plan.shared_bytes}, queue.device,
         queue.stream, p);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  using enum Feature;
  Features features =
      kPlanarWindow | kGeneralEpilogue |
      Features{in_full(variant.type), on_tensor_cores(variant.type), kInputRange, kGroups, kDepth,
               kVariableWeights};
  features.add(kUnaligned, variant.run == 1);
  table.add({join_text("depthwise_", name_of(variant.type), "_x", variant.run,
                       variant.shared && variant.run > 1 ? "_multiplier" : "",
                       variant.pixels == kShortStrip ? "_short" : ""),
             {},
             {{{features}}}},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::strip

#include "kernels/sample/sm90/schedule.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "kernels/depthwise/schedule.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/gemm/sm90/launch.hpp"
#include "ops/chain.hpp"

namespace onnxfuse::sm90_sample {
namespace {

constexpr int kSplits[] = {2, 3, 4, 6, 8};
constexpr int kMostPixels = 256;  // of one copy
constexpr int kMostChannels = 4096, kMostBatch = 1 << 20, kGateStep = 32;

bool accepts(const Variant& variant, const Block& block) {
  const ConvProblem &expansion = block.steps[0].layer, &filter = block.steps[1].layer;
  const ConvProblem& projection = block.layer();
  for (const Axis& axis : {filter.axes[1], filter.axes[2]})
    if (axis.kernel != variant.size || axis.stride != variant.stride || axis.pad >= variant.size ||
        axis.output > axis.input)
      return false;
  const Repertoire wide =
      CommonEpilogue(expansion.epilogue).needs() | CommonEpilogue(filter.epilogue).needs();
  return !(wide & ~kWideCurves) && expansion.is_pointwise() && projection.is_pointwise() &&
         !block.main().offset && filter.groups == filter.channels &&
         filter.filters == filter.channels && projection.channels == filter.filters &&
         filter.input_area() <= kMostPixels && filter.axes[2].output <= 16 &&
         filter.batch <= kMostBatch &&
         (expansion.channels | filter.channels | projection.filters) % 8 == 0 &&
         std::max({expansion.channels, filter.channels, projection.filters}) <= kMostChannels;
}

// Returns its size. The partial sums take the place of all that follows the header.
int lay_out(const Variant& variant, int groups, Params& p) {
  int end = sizeof(Header);
  const auto take = [&](int bytes) { return std::exchange(end, end + bytes); };
  p.plane_bytes = (p.area + 1) * 16;
  p.planes_offset = take(groups * kGroup / 8 * p.plane_bytes);
  p.taps_offset = take(groups * kRowBytes * variant.size * variant.size);
  p.vector_offset = take(groups * kRowBytes);
  p.input_offset = end = round_up(end, 1024);
  p.input_chunk_bytes = round_up(p.area * kRowBytes, 1024);
  p.weights_offset = p.input_offset + p.chunks * p.input_chunk_bytes;
  // A product may read pixels past the map, for nothing.
  const int expansion_end =
      p.weights_offset +
      std::max(groups * p.chunks * kGroup, pixels_at_once(variant.stride, variant.rows)) *
          kRowBytes;
  take(groups * p.filter_groups * kFilters * kRowBytes);
  p.group_sums_offset = take(groups * p.gate.depth * sizeof(float));
  p.block_sums_offset = take(variant.split * p.gate.depth * sizeof(float));
  const int warps = 4 * warpgroups_of(variant.stride, variant.rows);
  return std::max(
      {end, expansion_end, p.planes_offset + warps * p.runs_per_warp * variant.split * kRunsBytes});
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  if (!accepts(variant, block)) return {};
  const ConvProblem &expansion = block.steps[0].layer, &filter = block.steps[1].layer;
  const int warpgroups = warpgroups_of(variant.stride, variant.rows);
  Schedule plan{};
  Params& p = plan.params;
  p.split = Divisor(variant.split), p.groups = ceil_div(int(filter.channels), kGroup);
  plan.block_groups = ceil_div(p.groups, variant.split);
  p.height = int(filter.axes[1].input), p.width = int(filter.axes[2].input);
  p.area = p.height * p.width, p.output_area = int(filter.output_area());
  p.chunks = ceil_div(int(expansion.channels), kGroup);
  p.products = ceil_div(int(expansion.channels), 16);
  p.row_blocks = Divisor(ceil_div(p.output_area, 64));
  p.filter_groups = ceil_div(int(block.layer().filters), kFilters);
  p.job_products = ceil_div(p.filter_groups, warpgroups / p.row_blocks.value());
  p.runs_per_warp = ceil_div(2 * p.job_products, variant.split);
  if (p.groups < variant.split || plan.block_groups > warpgroups ||
      p.job_products > most_products(variant.stride, variant.rows))
    return {};

  depthwise::Tiling& tiling = p.filter;
  tiling.batch = int(filter.batch), tiling.group_channels = 1;
  tiling.pad_top = int(filter.axes[1].pad), tiling.pad_left = int(filter.axes[2].pad);
  tiling.stacked = filter.axes[2].output <= 8, tiling.box_width = kRowPitch;
  tiling.box_pixels = 2 * variant.rows * variant.stride * kRowPitch;
  if (block.layer().prologue.gate) {
    const auto gate = excitation::gate_of(links_of(block).front().block, 1);
    if (!gate || gate->hidden > kMostHidden ||
        !std::ranges::count(excitation::kUsualHidden, gate->first.kind) ||
        !std::ranges::count(excitation::kUsualGates, gate->second.kind))
      return {};
    p.gate = *gate, p.gate.depth = round_up(gate->hidden, kGateStep);
  }
  plan.shared_bytes = lay_out(variant, plan.block_groups, p);
  if (plan.shared_bytes > device.shared_bytes_per_block) return {};
  return plan;
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  using enum Operand;
  const Step &expansion = block.steps[0], &filter = block.steps[1], &projection = block.main();
  const ConvProblem& first = expansion.layer;
  const int blocks = int(first.batch) * variant.split;
  Params& p = plan.params;
  const TensorAxis read{first.channels, 1, kGroup};
  p.input = tiled_map(variant.type, expansion.buffers.get(kX),
                      {read, {first.input_pixels(), first.input_pitch(), p.area}});
  p.expand_weights = tiled_map(variant.type, expansion.buffers.get(kW),
                               {read, {first.filters, first.channels, kGroup}});
  p.project_weights = sm90::weight_map(projection.layer, projection.buffers.get(kW),
                                       projection.layer.channels, kFilters, kGroup);
  p.expand_bias = expansion.buffers.get<float>(kB), p.expand = CommonEpilogue(first.epilogue);
  p.filter.out = OutputStage(filter.layer, filter.buffers);
  p.filter.weights = filter.buffers.get(kW);
  p.filter.constant_weights = block.has_constant_weights();
  p.out = OutputStage(projection.layer, projection.buffers);
  const int first_blocks = std::min(blocks, queue.device.multiprocessors / 2);
  p.prefetches[0] = sm90::prefetch_of(projection, first_blocks);
  if (p.gate.hidden) {
    excitation::bind(p.gate, links_of(block).front().block, nullptr);
    for (int i : {1, 2}) p.prefetches[i] = sm90::prefetch_of(block.steps[2 + i], first_blocks);
  }
  p.backwards = !last_launch_went_backwards;
  const Repertoire needed = p.expand.needs() | p.filter.out.needs() | p.out.needs();
  launch(variant.versions(p.gate.hidden ? knows::kAll : needed),
         {dim3(blocks), dim3(128 * warpgroups_of(variant.stride, variant.rows)), plan.shared_bytes,
          variant.split, p.backwards != 0},
         queue.device, queue.stream, p);
}

Declaration declare(const Variant& variant) {
  using enum Feature;
  const Features operands = {on_tensor_cores(variant.type), kVariableWeights};
  const Features dense = operands | Features{kBias, kActivation};
  const Features projection = dense | kCommonEpilogue | Features{kResidual, kResidualRange};
  Pattern plain = {
      {dense | kInputRange, {.stored = false}},
      {dense | Features{kGroups, kWindow, kStride, kZeroPadding}, {.input = 1, .stored = false}}};
  Pattern gated = depthwise::with_gate(plain, operands);
  gated.back().wiring.stored = false;
  gated.push_back({projection | kInputGate, {.input = 1 + kGateSteps}});
  plain.push_back({projection, {.input = 1}});
  return {join_text("sm90_sample_", name_of(variant.type), "_", variant.size, "x", variant.size,
                    "s", variant.stride, "_", variant.rows, "x16_split", variant.split),
          {Ability::kAsyncCopy, Ability::kMma, Ability::kTma, Ability::kWgmma, Ability::kClusters},
          {plain, gated}};
}

}  // namespace

void add_kernels(KernelTable& table) {
  for (const Instance& instance : instances())
    for (const int split : kSplits) {
      const Variant variant{instance, split};
      table.add(declare(variant), variant, KernelFunctions{schedule, estimate, run});
    }
}

}  // namespace onnxfuse::sm90_sample

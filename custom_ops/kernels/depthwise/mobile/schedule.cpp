#include "kernels/depthwise/mobile/schedule.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"

namespace onnxfuse::mobile {
namespace {

constexpr int kWarpLimits[] = {2, 4, 6, 10, 20};
constexpr int kSplits[] = {1, 2, 3, 4, 6, 8};
constexpr int kFewestSplitWarps = 6;  // a cluster gains only where blocks would have more
// On Hopper, a block of up to this many channels and no expansion is quicker as its parts.
constexpr int kThinChannels = 32;
constexpr int kMostChannels = 4096, kMostFilters = 320;
constexpr int kMostResidentBlocks = 16;  // the lowest limit of these GPUs
// Clusters pay only where they leave the next kernel room, and so have one tile each.
constexpr double kMostClusterShare = 2.0 / 3;

bool is_offered(const Variant& variant, int warps) {
  return variant.split == 1 ||
         (may_split(variant.size, variant.stride, variant.rows) && warps >= kFewestSplitWarps);
}

bool accepts(const Variant& variant, const Block& block) {
  const ConvProblem& filter = filter_of(block).layer;
  for (const Axis& axis : {filter.axes[1], filter.axes[2]})
    if (axis.kernel != variant.size || axis.stride != variant.stride || axis.pad >= variant.size)
      return false;
  int64_t channels = block.steps.front().layer.channels;
  for (const Step& step : block.steps) {
    const ConvProblem& layer = step.layer;
    if (step.offset || layer.channels != channels || (channels | layer.filters) % 8 ||
        channels > kMostChannels)
      return false;
    if (&layer != &filter && !layer.is_pointwise()) return false;
    const bool projects = &layer == &block.layer();
    if (projects ? layer.filters > kMostFilters
                 : !CommonEpilogue(layer.epilogue).applies_to_pairs())
      return false;
    channels = layer.filters;
  }
  return filter.groups == filter.channels && filter.filters == filter.channels;
}

// The layout with the fewest tiles.
std::optional<Strips> strips_of(const Variant& variant, const ConvProblem& filter) {
  const auto& [depth, y, x] = filter.axes;
  const int size = variant.size, stride = variant.stride, window = 16 * stride;
  Strips s{.batch = int(filter.batch),
           .height = int(y.input),
           .width = int(x.input),
           .output_height = int(y.output),
           .output_width = int(x.output),
           .pad_top = int(y.pad),
           .pad_left = int(x.pad)};
  const int filled = s.pad_left + s.width, read = reach(s.output_width, size, stride);
  const int period =
      std::max(s.output_width, ceil_div(std::max(filled, read - s.pad_left), stride));
  s.period = Divisor(period * stride), s.output_period = Divisor(period);
  s.tiles_y = Divisor(ceil_div(s.output_height, variant.rows));
  if (1.0 * s.batch * period * stride * s.tiles_y.value() > 1 << 30) return {};
  for (const int wanted : {1, 2, 3, 4, 8, s.batch}) {
    const int samples = std::min(wanted, s.batch), last = (samples - 1) * period;
    // Columns past a tile's last are its first again, which serves where both are padding.
    const bool wraps = last * stride + std::max(filled, read - s.pad_left) <= window &&
                       last + s.output_width <= 16;
    const int advance = wraps ? 16 : (window - size) / stride + 1;
    const int across = ceil_div(last + s.output_width, advance);
    const int tiles = across * s.tiles_y.value() * ceil_div(s.batch, samples);
    if (wanted > 1 && tiles >= s.tiles) continue;
    s.samples = samples, s.advance = advance, s.tiles_x = Divisor(across), s.tiles = tiles;
  }
  return s;
}

// Lays out shared memory, and returns its size. A cluster's partial sums take the place of
// the input and the expansion's weights.
int lay_out(const Variant& variant, Params& p) {
  int end = p.stages * p.stage_bytes;
  const auto take = [&](int bytes) { return std::exchange(end, end + bytes); };
  const int inbox = round_up(p.groups * 2 * variant.rows, variant.split) * kRunsBytes;
  p.expand.weights_offset = take(p.products ? p.slice * p.expand.pitch : 0);
  end = round_up(end, 128);
  if (variant.split > 1) end = std::max(end, inbox);
  // The last job of an odd number of rows reads one more, from what follows, for nothing.
  p.filtered_offset = take(p.slice / 8 * variant.rows * kLineBytes);
  p.project.weights_offset = take(p.groups * kGroup * p.project.pitch);
  p.filter.weights_offset = take((p.slice + kChunk) * taps_bytes(variant.size));
  p.expand.bias_offset = take(p.slice * 8), p.filter.bias_offset = take(p.slice * 8);
  p.project.bias_offset = take(p.groups * kGroup * 8);
  p.counter_offset = take(16);
  return end;
}

// As few warps as take the same number of turns, at the chunks and at the projection's jobs.
int warps_for(const Variant& variant, const Params& p, int most) {
  const auto fewest = [&](int work) { return ceil_div(work, ceil_div(work, most)); };
  const int jobs = p.groups * ceil_div(variant.rows, rows_at_once(variant.rows));
  return std::max(fewest(p.slice / kChunk), fewest(jobs));
}

void bind(Layer& layer, const Step& step) {
  layer.weights = step.buffers.get(Operand::kW), layer.bias = step.buffers.get<float>(Operand::kB);
  layer.epilogue = CommonEpilogue(step.layer.epilogue);
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  if (!accepts(variant, block)) return {};
  const ConvProblem &first = block.steps.front().layer, &filter = filter_of(block).layer;
  const bool hopper = family_of(device) == Family::kSm90;
  if (hopper && &first == &filter && filter.channels <= kThinChannels) return {};
  const auto strips = strips_of(variant, filter);
  if (!strips) return {};
  if (variant.split > 1 &&
      1.0 * strips->tiles * variant.split > kMostClusterShare * device.multiprocessors)
    return {};
  Schedule plan{{*strips}};
  Params& p = plan.params;
  p.input_channels = int(first.channels), p.input_pitch = int(first.input_pitch());
  p.row_step = int64_t{2} * p.input_pitch * strips->width;
  p.channels = int(filter.channels);
  p.groups = ceil_div(int(block.layer().filters), kGroup);
  p.slice = round_up(ceil_div(p.channels, variant.split), kChunk), p.split = Divisor(variant.split);
  if (ceil_div(p.channels, p.slice) < variant.split) return {};
  p.products = &first == &filter ? 0 : ceil_div(p.input_channels, 16);
  p.planes = p.expand.pieces = Divisor(p.products ? 2 * p.products : p.slice / 8);
  p.project.pieces = Divisor(p.slice / 8);
  // An odd number of pieces, against bank conflicts.
  for (Layer* layer : {&p.expand, &p.project}) layer->pitch = (layer->pieces.value() + 1) * 16;
  p.stage_bytes = p.planes.value() * plane_bytes(variant.rows, variant.size, variant.stride);
  const int most_warps = warps_per_sm(variant.size, variant.stride, variant.rows, hopper);
  plan.warps = warps_for(variant, p, std::min(variant.warps, most_warps));
  for (const int fewer : kWarpLimits)
    if (fewer < variant.warps && plan.warps <= fewer && is_offered(variant, fewer)) return {};

  // Returns the tiles that the GPU then works on at once.
  const auto with_stages = [&](int stages) {
    p.stages = stages, plan.shared_bytes = lay_out(variant, p);
    plan.resident = std::min(
        {most_warps / plan.warps, device.blocks_that_fit(plan.shared_bytes), kMostResidentBlocks});
    return device.multiprocessors * plan.resident / variant.split;
  };
  const int at_once = with_stages(1);
  if (at_once == 0) return {};
  // A second stage is worth less than a block that it displaces.
  if (at_once < strips->tiles && with_stages(2) < at_once) with_stages(1);
  p.tile_step = ceil_div(strips->tiles, ceil_div(strips->tiles, at_once));
  plan.blocks = p.tile_step * variant.split;
  p.constant_weights = block.has_constant_weights();
  return plan;
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  Params& p = plan.params;
  p.input = block.steps.front().buffers.get(Operand::kX);
  if (p.products) bind(p.expand, block.steps.front());
  bind(p.filter, filter_of(block));
  bind(p.project, block.main());
  p.out = OutputStage(block.layer(), block.main().buffers);
  p.strips.backwards = !last_launch_went_backwards;
  const Repertoire needed =
      p.out.needs() | p.filter.epilogue.needs() | (p.products ? p.expand.epilogue.needs() : 0);
  launch(variant.versions(portable_needs(needed, queue.device)),
         {dim3(plan.blocks), dim3(32 * plan.warps), plan.shared_bytes, variant.split,
          p.strips.backwards != 0, true},
         queue.device, queue.stream, p);
}

std::vector<Pattern> patterns_of(const Variant& variant) {
  using enum Feature;
  const Features dense = {on_tensor_cores(variant.type), kVariableWeights, kBias, kActivation};
  const Features filter = dense | Features{kGroups, kWindow, kStride, kZeroPadding};
  const StepPattern projection = {dense | kCommonEpilogue | Features{kResidual, kResidualRange},
                                  {.input = 1}};
  return {{{filter | kInputRange, {.stored = false}}, projection},
          {{dense | kInputRange, {.stored = false}},
           {filter, {.input = 1, .stored = false}},
           projection}};
}

std::string name_of(const Variant& variant) {
  return join_text("mobile_", onnxfuse::name_of(variant.type), "_", variant.size, "x", variant.size,
                   "s", variant.stride, "_", variant.rows, "x16_warps", variant.warps,
                   variant.split > 1 ? join_text("_split", variant.split) : "");
}

}  // namespace

void add_kernels(KernelTable& table) {
  for (const Instance& instance : instances())
    for (const int split : kSplits)
      for (const int warps : kWarpLimits) {
        const Variant variant{instance, warps, split};
        Abilities needs = mma_for(instance.type);
        needs.add(Ability::kClusters, split > 1);
        needs.add(Ability::kAsyncCopy, needs_async_copy(instance.stride, instance.rows));
        if (is_offered(variant, warps))
          table.add({name_of(variant), needs, patterns_of(variant)}, variant,
                    KernelFunctions{schedule, estimate, run});
      }
}

}  // namespace onnxfuse::mobile

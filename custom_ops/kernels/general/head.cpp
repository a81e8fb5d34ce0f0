#include <algorithm>

#include "core/error.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/general/head.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::head {
namespace {

constexpr int kMaxFilters = 32;
// Each slab of filters reads the whole input.
constexpr int kMaxSlabs = 3;

bool accepts(const Variant& variant, const ConvProblem& problem) {
  const auto& [depth, height, width] = problem.axes;
  for (const Axis& axis : {height, width})
    if ((problem.transposed ? axis.dilation : axis.stride) != 1 || axis.pad < 0 ||
        axis.kernel * axis.dilation * axis.stride > 1 << 12)
      return false;
  if (variant.slides && (problem.transposed || height.kernel == 1 || height.dilation != 1 ||
                         !is_common(problem.prologue.activation.kind)))
    return false;
  return problem.channels * size_of(variant.type) % 16 == 0 &&
         problem.channels * problem.taps() <= 1 << 20 &&
         problem.filters - problem.store.dropped <= kMaxFilters;
}

// For tiles of `positions`, if these yield an output. With `slides`, the axis has no columns.
std::optional<AxisWalk> walk(const Axis& axis, bool transposed, bool slides, int positions) {
  const int taps = slides ? 1 : int(axis.kernel), spread = int(axis.stride), pad = int(axis.pad);
  const int margin = transposed ? ceil_div(taps, spread) - 1 : (taps - 1) * int(axis.dilation);
  if (margin >= positions) return {};
  AxisWalk walk{.input = int(axis.input), .output = int(axis.output), .step = positions - margin};
  if (transposed) {
    walk.first_input = pad / spread - margin, walk.last_input = (walk.output - 1 + pad) / spread;
    walk.first_output = -(pad % spread), walk.lead = margin, walk.distance = -1;
  } else {
    walk.first_input = -pad, walk.distance = int(axis.dilation);
    walk.last_input = walk.output - 1 - pad + int(axis.kernel - 1) * walk.distance;
  }
  walk.spread = Divisor(spread), walk.taps = Divisor(taps);
  walk.outputs = Divisor(walk.step * spread);
  walk.tiles = Divisor(ceil_div(walk.output - walk.first_output, walk.outputs.value()));
  return walk;
}

// Lays a block's warps out so that the fewest pixels are read. Leaves `tiles` at 0 if none serves.
void choose_tile(const Variant& variant, const ConvProblem& problem, Params& p) {
  const int strips = strips_for(variant.columns);
  double least = INFINITY;
  const auto consider = [&](int warps_x, bool one_row) {
    const int warp_width = kStripPixels * (one_row ? strips : 1), width = warps_x * warp_width;
    const int height = one_row ? 1 : variant.warps / warps_x * strips;
    const auto y = walk(problem.axes[1], problem.transposed, variant.slides, height);
    const auto x = walk(problem.axes[2], problem.transposed, false, width);
    if (!y || !x) return;
    const int tiles = y->tiles.value() * x->tiles.value();
    if (tiles >= least) return;
    least = tiles;
    p.y = *y, p.x = *x, p.warps_x = Divisor(warps_x), p.warp_width = warp_width;
    p.tile_width = Divisor(width), p.strip_step = one_row ? kStripPixels : width;
    p.positions = (height + p.slides.value() - 1) * width;
    p.tiles = tiles * int(problem.batch * problem.axes[0].output);
  };
  if (!variant.slides) consider(variant.warps, true);
  for (int warps_x = variant.warps; warps_x > 0; --warps_x)
    if (variant.warps % warps_x == 0) consider(warps_x, false);
}

void describe_output(const ConvProblem& problem, Params& p) {
  const Store& store = problem.store;
  const int64_t channels = problem.stored_channels();
  p.filters = int(problem.filters - store.dropped), p.shuffled_filters = Divisor(channels);
  p.float_output = problem.types.output == DataType::kFloat32;
  int64_t stride = store.channels_first ? 1 : problem.stored_pitch();
  for (int i = 2; i >= 0; --i) {
    p.shuffle[i] = Divisor(store.shuffle[i]), p.shuffle_strides[i] = stride;
    p.strides[i] = stride * store.shuffle[i];
    stride = p.strides[i] * problem.axes[i].output;
  }
  p.channel_stride = store.channels_first ? stride : 1;
  p.sample_stride = store.channels_first ? stride * channels : stride;
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  if (!accepts(variant, problem)) return {};
  const auto& [depth, height, width] = problem.axes;
  Schedule plan{};
  Params& p = plan.params;
  describe_output(problem, p);
  p.slides = Divisor(variant.slides ? height.kernel : 1);
  const int taps = int(height.kernel * width.kernel) / p.slides.value();
  if (taps > variant.columns) return {};
  const int slabs = ceil_div(p.filters, variant.columns / taps);
  if (slabs > kMaxSlabs || (variant.columns > 32 && taps * p.filters <= 32)) return {};
  p.block_filters = Divisor(ceil_div(p.filters, slabs));
  choose_tile(variant, problem, p);
  if (p.tiles == 0) return {};

  p.input_activation = problem.prologue.activation;
  p.uncommon_prologue = !is_common(p.input_activation.kind);
  // TF32 needs its rounding.
  p.common_prologue =
      !p.uncommon_prologue && (problem.prologue.any() || size_of(variant.type) == 4);
  p.constant_weights = problem.constant_weights, p.transposed = problem.transposed;
  p.pad_mode = problem.pad_mode;
  p.channels = int(problem.channels), p.input_pitch = int(problem.input_pitch());
  p.window = int(problem.taps());
  p.depth_input = int(depth.input), p.depth_taps = int(depth.kernel), p.depth_pad = int(depth.pad);
  p.depth_dilation = int(depth.dilation), p.depth_stride = Divisor(depth.stride);
  p.chunks = Divisor(ceil_div(p.channels * size_of(variant.type), kChunkBytes));

  // A quad's lanes store neighbouring pairs, and this pitch puts four quads in different banks.
  p.sums_pitch = variant.warps * strips_for(variant.columns) * kStripPixels + 8;
  const int64_t weight_bytes =
      depth.kernel * p.slides.value() * p.chunks.value() * variant.columns * kChunkBytes;
  if (weight_bytes > device.shared_bytes_per_block) return {};
  p.sums_offset = sizeof(Header) + weight_bytes;
  p.affine_offset = p.sums_offset + taps * p.block_filters.value() * p.sums_pitch * sizeof(float);
  p.sources_offset = p.affine_offset + (problem.prologue.affine || problem.prologue.norm) * 2 *
                                           p.channels * sizeof(float);
  plan.shared_bytes = p.sources_offset + p.positions * sizeof(int);
  const int resident = std::min(warps_per_sm(variant.columns) / variant.warps,
                                device.blocks_that_fit(plan.shared_bytes));
  if (resident == 0) return {};
  plan.grid = dim3(std::clamp(device.multiprocessors * resident / slabs, 1, p.tiles), slabs);
  return plan;
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  Params& p = plan.params;
  p.out = OutputStage(problem, buffers);
  p.input = buffers.get(Operand::kX), p.weights = buffers.get(Operand::kW);
  p.input_scale = buffers.get<float>(Operand::kInputScale);
  p.input_shift = buffers.get<float>(Operand::kInputShift);
  if (const float* norm = buffers.get<float>(Operand::kInputNorm))
    p.input_scale = norm, p.input_shift = norm + p.channels, p.scale_stride = 2 * p.channels;
  p.input_slope = buffers.get<float>(Operand::kInputSlope);
  p.input_frequency = buffers.get<float>(Operand::kInputFrequency);
  p.backwards = !last_launch_went_backwards;
  launch(variant.function,
         {plan.grid, dim3(32 * variant.warps), plan.shared_bytes, 1, p.backwards != 0},
         queue.device, queue.stream, p);
}

}  // namespace

void add_variants(KernelTable& table, DataType type, int columns, void (*function)(Params)) {
  using enum Feature;
  const Features features =
      kPlanarWindow | kEveryPadding | kEveryStore | kGeneralEpilogue |
      Features{on_tensor_cores(type), kInputRange, kInputAffine, kInputNorm,      kInputActivation,
               kInputSnake,           kTransposed, kDepth,       kVariableWeights};
  // Wider tiles pay only for large windows, whose margins are wide.
  for (int warps = 4; warps <= (columns == 32 ? 6 : 4); warps += 2)
    for (const bool slides : {false, true})
      table.add({join_text("head_", tensor_core_name_of(type), "_",
                           warps * strips_for(columns) * kStripPixels, "x", columns,
                           slides ? "_sliding" : ""),
                 mma_for(type),
                 {{{features}}}},
                Variant{type, columns, function, warps, slides},
                KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::head

// The host side of the Hopper implicit-GEMM kernel: a schedule and buffers become a launch.
#include <bit>

#include "kernels/device/launch.cuh"
#include "kernels/gemm/sm90/params.cuh"

namespace onnxfuse::sm90 {
namespace {

void describe_tensors(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
                      const ConvBuffers& buffers, Params& p) {
  const DataType type = problem.type;
  const int box = p.chunk_channels, run = 16 / size_of(type);
  const int64_t channels = problem.group_channels();
  const int64_t pitch = problem.input_pitch();
  const std::span walk(plan.walk, plan.rank);
  if (plan.rank == 0)
    p.input = tiled_map(type, buffers.input,
                        {{problem.channels, 1, box}, {p.pixels, pitch, plan.copy_rows}});
  else if (plan.isolated_groups)
    p.input = im2col_map(type, buffers.input, {problem.groups, channels}, channels, pitch, walk,
                         box, plan.copy_rows);
  else
    p.input = im2col_map(type, buffers.input, {problem.batch, pitch * problem.input_area()},
                         problem.channels, pitch, walk, box, plan.copy_rows);
  // The three middle axes put the filters in the order of Accumulator::column_of.
  const auto weight_map = [&](const void* data, int64_t length, int64_t taps) {
    return tiled_map(type, data,
                     {{length, 1, box},
                      {2, taps * length, 2},
                      {problem.filters / run, run * taps * length, variant.columns / run},
                      {run / 2, 2 * taps * length, run / 2},
                      {taps, length, 1}});
  };
  p.weights = weight_map(buffers.weights, channels, problem.taps());
  if (problem.prologue.gate)
    p.side_input =
        tiled_map(type, buffers.input_gate,
                  {{channels, 1, box}, {problem.batch, channels, plan.gate_rows}}, false);
  if (const int64_t length = problem.shortcut.channels) {
    const Samples samples{problem.batch, problem.shortcut_pixels() / problem.batch * length};
    p.side_input = im2col_map(type, buffers.shortcut_input, samples, length, length,
                              plan.shortcut_walk, box, variant.tile_rows());
    p.side_weights = weight_map(buffers.shortcut_weights, length, 1);
  }
}

Params make_params(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
                   const ConvBuffers& buffers, bool backwards) {
  Params p{};
  const int size = size_of(problem.type);
  p.out = OutputStage(problem, buffers);
  p.warpgroups = variant.warpgroups(), p.paired = variant.consumers == Consumers::kPaired;
  p.halo = variant.halo, p.tile_rows = variant.tile_rows();
  p.split_shift = std::countr_zero(unsigned(variant.split));
  p.tiles = plan.tiles, p.clusters = plan.blocks / variant.split;
  p.copies = plan.copies, p.steps_per_copy = plan.steps_per_copy;
  p.tiles_n = Divisor(plan.tiles_n), p.tiles_per_group = Divisor(plan.tiles_per_group);
  p.main_copies = plan.copies - plan.shortcut_copies;
  p.copies_per_chunk = Divisor(p.main_copies / plan.chunks);
  p.row_origin = backwards ? (plan.tiles / plan.tiles_n - 1) * p.tile_rows : 0;
  p.row_step = backwards ? -p.tile_rows : p.tile_rows;
  p.group_channels = int(problem.group_channels()), p.group_filters = int(problem.group_filters());
  p.scatters = problem.transposed;
  p.pixels = int(p.scatters ? problem.input_pixels() : problem.output_pixels());
  p.planes = int(problem.batch * problem.axes[0].output);
  p.isolated_groups = plan.isolated_groups;

  p.rank = plan.rank;
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = problem.axes[2 - i];
    p.walked[i] = Divisor(plan.walked[i]),
    p.kernel[i] = Divisor(i < plan.halo_axes ? 1 : axis.kernel);
    p.lower[i] = -int(axis.pad), p.stride[i] = int(axis.stride), p.dilation[i] = int(axis.dilation);
  }
  for (int i = 0; i < 2; ++i) p.shortcut_stride[i] = int(plan.shortcut_walk[i].step);
  if (plan.phases == 2) {  // the taps go from one phase to the other, and then a row further on
    p.odd_phase_offset = plan.input_stage_bytes / 2;
    p.tap_columns = 2, p.tap_step = p.odd_phase_offset / 16;
    p.tap_row_step = plan.row_bytes / 16 - 2 * p.tap_step;
  } else if (variant.halo) {
    p.tap_step = p.dilation[0] * plan.row_bytes / 16;
    p.tap_columns = int(problem.axes[2].kernel);
    if (plan.halo_axes == 2 && problem.axes[1].kernel > 1)
      p.tap_row_step =
          p.dilation[1] * plan.walked[0] * plan.row_bytes / 16 - p.tap_columns * p.tap_step;
  }

  p.row_bytes = plan.row_bytes, p.chunk_channels = plan.row_bytes / size;
  p.descriptor = tile_descriptor(plan.row_bytes) >> 32;
  p.last_chunk = (plan.chunks - 1) * p.copies_per_chunk.value();
  p.last_products = ceil_div((p.group_channels - (plan.chunks - 1) * p.chunk_channels) * size, 32);
  p.input_stages = plan.input_stages, p.input_stage_bytes = plan.input_stage_bytes;
  p.copy_bytes = plan.phases * (plan.copy_rows + plan.gate_rows) * plan.row_bytes;
  p.weight_stages = plan.weight_stages, p.weight_stage_bytes = plan.weight_stage_bytes;
  p.resident_weights = plan.resident_weights;
  const auto distance = [](int count, int stages) {
    return RingPosition{count % stages, count / stages % 2};
  };
  p.input_skip = distance(plan.copies, plan.input_stages);
  p.weight_skip = distance(plan.steps, plan.weight_stages);
  p.weights_offset = plan.input_stages * plan.input_stage_bytes;
  p.residuals_offset = p.weights_offset + plan.weight_stages * plan.weight_stage_bytes;
  p.prefetches_residual = plan.residual_bytes > 0;
  p.exchange_offset = p.residuals_offset + plan.residual_bytes;
  p.affine_offset = p.exchange_offset + plan.exchange_bytes;
  p.barriers_offset = p.affine_offset + plan.affine_bytes;

  p.constant_weights = problem.constant_weights;
  const auto prefetch = [&](const void* data, int64_t length) {
    const int64_t bytes = plan.resident_weights ? 0 : problem.filters * length * size;
    const int64_t share = round_up<int64_t>(ceil_div<int64_t>(bytes, plan.blocks), 128);
    return Prefetch{static_cast<const char*>(data), bytes, std::min<int64_t>(share, 1 << 17)};
  };
  p.prefetches[0] = prefetch(buffers.weights, problem.taps() * problem.group_channels());
  p.prefetches[1] = prefetch(buffers.shortcut_weights, problem.shortcut.channels);

  p.input_scale = buffers.input_scale, p.input_shift = buffers.input_shift;
  p.input_clamp = Clamp(problem.prologue.activation);
  p.gated = problem.prologue.gate, p.area = Divisor(problem.output_area());
  describe_tensors(variant, plan, problem, buffers, p);
  return p;
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(variant.name(), kShortcut), variant_(variant), function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto plan = schedule(variant_, problem, device);
    if (!plan) return {};
    return sm90::predict(variant_, *plan, problem, device);
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    const Schedule plan = schedule(variant_, problem, device).value();
    // The largest tiles take registers from the producers, which must then be a whole warpgroup.
    const int threads = variant_.warpgroups() * 128 + (variant_.sums() > 64 ? 128 : 64);
    const bool backwards = !last_launch_went_backwards;
    launch(function_,
           {dim3(plan.blocks), dim3(threads), plan.shared_bytes, variant_.split, backwards}, device,
           stream, make_params(variant_, plan, problem, buffers, backwards));
  }

 private:
  Variant variant_;
  void (*function_)(Params);
};

}  // namespace

void add_variants(KernelTable& table, const Instance& instance, void (*kernel)(Params)) {
  for (const Variant& variant : variants_of(instance))
    table.push_back(std::make_unique<Kernel>(variant, kernel));
}

}  // namespace onnxfuse::sm90

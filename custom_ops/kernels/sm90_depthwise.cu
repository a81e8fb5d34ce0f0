// The table entries, tiling and cost model of the tensor-core depthwise kernel.
#include "conv/cost.hpp"
#include "conv/kernel.hpp"
#include "core/error.hpp"
#include "kernels/sm90_depthwise.cuh"
#include "kernels/tensor_map.hpp"

namespace onnxfuse {
namespace sm90_depthwise {
namespace {

struct Variant {
  DataType type;
  int size, stride, rows, channels;
};

struct Schedule {
  Params params;  // without buffers
  int blocks, blocks_per_sm, shared_bytes;
};

bool accepts(const Variant& variant, const ConvProblem& problem) {
  const int64_t group = problem.group_channels();
  for (const Axis& axis : {problem.axes[1], problem.axes[2]})
    if (axis.kernel != variant.size || axis.stride != variant.stride || axis.dilation != 1)
      return false;
  return problem.type == variant.type && problem.has_plain_input() && !problem.transposed &&
         problem.aligned && problem.has_32_bit_indices() && problem.axes[0] == Axis{} &&
         problem.filters == problem.channels && problem.channels % 8 == 0 && 8 % group == 0 &&
         (variant.channels == 16 || problem.channels > variant.channels / 2);
}

std::optional<Schedule> schedule(const Variant& variant, const ConvProblem& problem,
                                 const Device& device) {
  if (!accepts(variant, problem)) return {};
  Schedule plan{};
  Params& p = plan.params;
  const int width = int(problem.axes[2].output), height = int(problem.axes[1].output);
  p.batch = int(problem.batch), p.group_channels = int(problem.group_channels());
  p.pad_top = int(problem.axes[1].pad), p.pad_left = int(problem.axes[2].pad);
  // Stacked strips read more margin, so they have to save a tenth of the tiles.
  p.stacked = 1.1 * ceil_div(width, 8) * ceil_div(p.batch, 2) < 1.0 * ceil_div(width, 16) * p.batch;
  p.row_bytes = variant.channels * 2;
  p.box_width = ((16 >> p.stacked) - 1) * variant.stride + variant.size;
  p.box_height = (variant.rows - 1) * variant.stride + variant.size;
  p.copy_bytes = (p.box_width * p.box_height * p.row_bytes) << p.stacked;
  p.stage_bytes = round_up(p.copy_bytes, 1024);
  p.staging_bytes = round_up(16 * variant.rows * p.row_bytes, 1024);
  const int slabs = ceil_div(int(problem.channels), variant.channels);
  p.slabs = Divisor(slabs);
  p.tiles_x = Divisor(ceil_div(width, 16 >> p.stacked));
  p.tiles_y = Divisor(ceil_div(height, variant.rows));
  p.tiles = p.tiles_x.value() * p.tiles_y.value() * ceil_div(p.batch, 1 << p.stacked);

  // One stage if every tile can have a resident block of its own, else two.
  const int by_registers = (variant.size == 3 ? 3 : 2) * 64 / variant.channels;
  for (p.stages = 1; p.stages <= 2; ++p.stages) {
    plan.shared_bytes = p.stages * (p.stage_bytes + p.staging_bytes + int(sizeof(Barrier)));
    plan.blocks_per_sm =
        std::min(by_registers, (device.shared_bytes_per_block + 1024) / (plan.shared_bytes + 1024));
    if (plan.blocks_per_sm == 0) return {};
    const int per_slab = std::max(1, device.multiprocessors * plan.blocks_per_sm / slabs);
    p.tile_step = ceil_div(p.tiles, ceil_div(p.tiles, per_slab));
    if (p.stages == 2 || p.tile_step == p.tiles) break;
  }
  plan.blocks = p.tile_step * slabs;
  return plan;
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("sm90_depthwise_", name_of(variant.type), "_", variant.size, "x",
                             variant.size, "s", variant.stride, "_", variant.rows, "x16x",
                             variant.channels)),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto plan = schedule(variant_, problem, device);
    if (!plan) return {};
    const Params& p = plan->params;
    const double turns = ceil_div(p.tiles, p.tile_step);
    const double per_sm = ceil_div(plan->blocks, device.multiprocessors) * turns;
    const double unit = variant_.rows * (variant_.size * variant_.size * 0.8 + 8);
    const double clocks =
        cost::overlapped(per_sm * (variant_.channels / 8 * unit + p.copy_bytes / p.row_bytes),
                         turns * (4 * unit + 400));
    return 2 +
           cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Schedule plan = schedule(variant_, problem, device).value();
    Params& p = plan.params;
    const auto map = [&](const void* data, int64_t width, int64_t height, int box_width,
                         int box_height) {
      const int64_t channels = problem.channels;
      return tiled_map(problem.type, data,
                       {{channels, 1, variant_.channels},
                        {width, channels, box_width},
                        {height, channels * width, box_height},
                        {problem.batch, channels * width * height, 1 << p.stacked}});
    };
    const auto& [depth, height, width] = problem.axes;
    p.input = map(buffers.input, width.input, height.input, p.box_width, p.box_height);
    p.output = map(buffers.output, width.output, height.output, 16 >> p.stacked, variant_.rows);
    p.out = OutputStage(problem, buffers);
    p.weights = buffers.weights, p.constant_weights = problem.constant_weights;
    launch(function_, {dim3(plan.blocks), dim3(variant_.channels * 4), plan.shared_bytes}, device,
           stream, p);
  }

 private:
  Variant variant_;
  void (*function_)(Params);
};

template <class T, int kSize, int kStride, int... kRows> void add_filter(KernelTable& table) {
  for (const int channels : {64, 32, 16})
    (table.push_back(std::make_unique<Kernel>(
         Variant{kDataTypeOf<T>, kSize, kStride, kRows, channels}, conv<T, kSize, kStride, kRows>)),
     ...);
}

template <class T> void add_filters(KernelTable& table) {
  add_filter<T, 3, 1, 7, 4, 2>(table);
  add_filter<T, 3, 2, 7, 4, 2>(table);
  add_filter<T, 5, 1, 7, 2>(table);
  add_filter<T, 5, 2, 4, 2>(table);
  add_filter<T, 7, 1, 7, 2>(table);
}

}  // namespace
}  // namespace sm90_depthwise

void add_sm90_depthwise(KernelTable& table) {
  sm90_depthwise::add_filters<__half>(table);
  sm90_depthwise::add_filters<__nv_bfloat16>(table);
}

}  // namespace onnxfuse

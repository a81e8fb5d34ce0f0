// The table entries, tiling and cost model of the few-channel kernel.
#include "core/error.hpp"
#include "kernels/stem/sm90/stem.cuh"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace sm90_stem {
namespace {

struct Variant {
  DataType type;
  int rows, columns;
};

struct Schedule {
  Params params;  // without buffers
  int blocks_per_sm, shared_bytes;
  dim3 grid;
};

bool accepts(const Variant& variant, const ConvProblem& problem) {
  return problem.type == variant.type && !problem.prologue.any() && problem.input_gap == 0 &&
         !problem.transposed && (problem.type != DataType::kFloat32 || problem.allow_tf32) &&
         problem.aligned && problem.has_32_bit_indices() &&
         problem.input_area() * problem.channels < 1 << 30 && problem.groups == 1 &&
         problem.channels <= 16 && problem.taps() <= 4096 &&
         problem.filters * size_of(problem.type) % 16 == 0 && problem.filters <= 4096 &&
         (variant.columns == 32 || problem.filters > variant.columns / 2);
}

std::optional<Schedule> schedule(const Variant& variant, const ConvProblem& problem,
                                 const Device& device) {
  if (!accepts(variant, problem)) return {};
  Schedule plan{};
  Params& p = plan.params;
  const auto& [depth, height, width] = problem.axes;
  p.float_input = problem.input_type == DataType::kFloat32, p.channels = int(problem.channels);
  p.constant_weights = problem.constant_weights;
  p.sample_stride = problem.input_area() * problem.channels;
  p.channel_stride = problem.channels_first_input ? int(problem.input_area()) : 1;
  p.pixel_stride = problem.channels_first_input ? 1 : p.channels;
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = problem.axes[i];
    p.input_size[i] = int(axis.input), p.stride[i] = int(axis.stride), p.pad[i] = int(axis.pad);
    p.dilation[i] = int(axis.dilation), p.kernel[i] = Divisor(axis.kernel);
  }
  p.channel_words = Divisor(ceil_div(p.channels * size_of(problem.type), 4));
  p.planes = int(depth.kernel) * p.channel_words.value();
  p.words = int(problem.taps()) * p.channel_words.value(), p.products = ceil_div(p.words, 8);

  // Tiles are 16 wide, or wider where the output is too low to fill them.
  for (p.width_shift = 4; (variant.rows >> p.width_shift) >= 2 * height.output;) ++p.width_shift;
  const int columns = 1 << p.width_shift, rows = variant.rows / columns;
  const auto reach = [](const Axis& axis, int outputs) {
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
  };
  if (double(reach(width, columns)) * reach(height, rows) * p.planes > 1 << 16) return {};
  p.tile_width = Divisor(reach(width, columns)), p.tile_height = Divisor(reach(height, rows));
  p.plane_words = p.tile_width.value() * p.tile_height.value();
  p.tiles_x = Divisor(ceil_div(int(width.output), columns));
  p.tiles_y = Divisor(ceil_div(int(height.output), rows));
  p.tiles = p.tiles_x.value() * p.tiles_y.value() * int(depth.output * problem.batch);

  plan.shared_bytes = p.products * (variant.columns + 1) * 32 + p.planes * p.plane_words * 4;
  plan.blocks_per_sm = std::min(4, device.blocks_that_fit(plan.shared_bytes));
  if (plan.blocks_per_sm == 0) return {};
  const int tiles_n = ceil_div(int(problem.filters), variant.columns);
  const int slots = std::max(1, device.multiprocessors * plan.blocks_per_sm / tiles_n);
  plan.grid = dim3(std::min(p.tiles, slots), tiles_n);
  return plan;
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("sm90_stem_", tensor_core_name_of(variant.type), "_", variant.rows,
                             "x", variant.columns)),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto plan = schedule(variant_, problem, device);
    if (!plan) return {};
    const Params& p = plan->params;
    const double turns = ceil_div<int>(p.tiles, plan->grid.x);
    const double per_sm =
        ceil_div<int>(plan->grid.x * plan->grid.y, device.multiprocessors) * turns;
    const double tile = p.products * variant_.rows * variant_.columns / 128.0 +
                        p.planes * p.plane_words * (p.pixel_stride > 4 ? 0.8 : 0.25) +
                        variant_.rows * variant_.columns / 20.0;
    const double clocks =
        (variant_.rows > 128 ? 3.4 : 2.4) * cost::overlapped(per_sm * tile, turns * (tile + 1500)) +
        p.products * variant_.columns * 3;
    return 1.2 +
           cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Schedule plan = schedule(variant_, problem, device).value();
    Params& p = plan.params;
    p.out = OutputStage(problem, buffers), p.input = buffers.input, p.weights = buffers.weights;
    launch(function_, {plan.grid, dim3(kThreads), plan.shared_bytes}, device, stream, p);
  }

 private:
  Variant variant_;
  void (*function_)(Params);
};

template <class T> void add_tiles(KernelTable& table) {
  table.push_back(std::make_unique<Kernel>(Variant{kDataTypeOf<T>, 64, 32}, conv<T, 1, 32>));
  table.push_back(std::make_unique<Kernel>(Variant{kDataTypeOf<T>, 128, 64}, conv<T, 2, 64>));
  table.push_back(std::make_unique<Kernel>(Variant{kDataTypeOf<T>, 128, 32}, conv<T, 2, 32>));
  table.push_back(std::make_unique<Kernel>(Variant{kDataTypeOf<T>, 256, 32}, conv<T, 4, 32>));
}

}  // namespace
}  // namespace sm90_stem

void add_sm90_stem(KernelTable& table) {
  sm90_stem::add_tiles<__half>(table);
  sm90_stem::add_tiles<__nv_bfloat16>(table);
  sm90_stem::add_tiles<float>(table);
}

}  // namespace onnxfuse

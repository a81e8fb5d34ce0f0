// The table entries, schedule and cost model of the kernel for few filters.
#include <algorithm>

#include "core/error.hpp"
#include "kernels/general/narrow.cuh"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace narrow {
namespace {

struct Schedule {
  Params params;  // without buffers
  int slots, blocks, shared_bytes;
};

// The most input pixels from the first corner of `rows` consecutive outputs to the last.
int64_t widest_reach(const Axis& height, const Axis& width, int rows) {
  const auto most = [&](int64_t period, int64_t jump) {
    return jump * (jump > 0 ? ceil_div<int64_t>(rows - 1, period) : (rows - 1) / period);
  };
  return (rows - 1) * width.stride +
         most(width.output, height.stride * width.input - width.output * width.stride) +
         most(width.output * height.output,
              (height.input - height.output * height.stride) * width.input);
}

AxisWalk walk(const Axis& axis) {
  return {Divisor(axis.output), Divisor(axis.kernel), Divisor(axis.dilation),
          int(axis.input),      int(axis.stride),     int(axis.pad)};
}

class Kernel final : public ConvKernel {
 public:
  Kernel(DataType type, int rows, void (*function)(Params))
      : ConvKernel(join_text("narrow_", tensor_core_name_of(type), "_", rows)),
        type_(type),
        rows_(rows),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto plan = schedule(problem, device);
    if (!plan) return {};
    const Params& p = plan->params;
    const bool straddles = problem.groups > 1 && p.pixel_units.value() % 2;
    const double products =
        p.steps * (0.33 + 0.0051 * p.tile_columns) * (type_ == DataType::kFloat32 ? 1.6 : 1);
    const double epilogue =
        0.114 * p.tile_columns + 0.22 * !p.aligned_output * std::min(p.columns, p.tile_columns);
    const double tile = 307 + rows_ * (products + epilogue) +
                        (straddles ? 1.06 : 0.64) * plan->slots * p.pixel_units.value();
    const double turns = ceil_div(p.tiles, p.tile_step);
    const double block = turns * tile + 1.04 * p.tile_columns * p.units;
    const double clocks = cost::overlapped(ceil_div(plan->blocks, device.multiprocessors) * block,
                                           0.47 * block + 2420 * turns);
    // Whole sectors in and out suit the GEMM kernels, so there this one must lead clearly.
    const double margin = p.aligned_output && p.pixel_units.value() % 2 == 0 ? 1.35 : 1;
    return 0.8 + margin * cost::overlapped(clocks / cost::kClocksPerMicrosecond,
                                           0.8 * cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Schedule plan = schedule(problem, device).value();
    Params& p = plan.params;
    p.out = OutputStage(problem, buffers), p.input = buffers.input, p.weights = buffers.weights;
    p.backwards = !last_launch_went_backwards;
    launch(function_,
           {dim3(plan.blocks), dim3(kThreads), plan.shared_bytes, 1, p.backwards != 0, true},
           device, stream, p);
  }

 private:
  bool accepts(const ConvProblem& problem) const {
    const auto& [depth, height, width] = problem.axes;
    if (problem.type != type_ || problem.input_type != type_ || problem.channels_first_input ||
        problem.prologue.any() || (type_ == DataType::kFloat32 && !problem.allow_tf32) ||
        !problem.aligned || !problem.has_32_bit_indices() || depth != Axis{} ||
        problem.group_channels() * size_of(type_) % 16 != 0 ||
        problem.group_filters() * (problem.transposed ? problem.taps() : 1) > 4 * kMaxColumns)
      return false;
    if (problem.transposed) return problem.scatters();
    // Corners must rise from each output to the next, and the taps' bits leave one spare.
    for (const Axis& axis : {height, width})
      if ((axis.output - 1) * axis.stride >= axis.input ||
          (axis.pad + axis.kernel * axis.dilation + axis.stride) * width.input >= 1 << 28)
        return false;
    return height.kernel + width.kernel < 32;
  }

  std::optional<Schedule> schedule(const ConvProblem& problem, const Device& device) const {
    if (!accepts(problem)) return {};
    Params p{};
    Axis height = problem.axes[1], width = problem.axes[2];
    if (problem.transposed) {
      p.spread_y = Divisor(height.kernel), p.spread_x = Divisor(width.kernel);
      height = {height.input, height.input}, width = {width.input, width.input};
    }
    p.columns = int(problem.group_filters()) * p.spread_y.value() * p.spread_x.value();
    p.column_tiles = Divisor(ceil_div(p.columns, kMaxColumns));
    p.tile_columns = round_up(ceil_div(p.columns, p.column_tiles.value()), 8);

    const int64_t pixel_units = problem.group_channels() * size_of(type_) / 16;
    const int64_t units = pixel_units * height.kernel * width.kernel;
    const int64_t span =
        widest_reach(height, width, rows_) + (width.kernel - 1) * width.dilation + 1;
    const int64_t band = std::min(span, width.input * height.dilation);
    const int64_t slots = span + (height.kernel - 1) * band;
    const int64_t pixels = problem.batch * height.output * width.output;
    if (std::max(units, slots) > 1 << 13 || pixel_units > kThreads) return {};

    p.y = walk(height), p.x = walk(width), p.band = int(band), p.bands_apart = band == span;
    p.pixels = int(pixels), p.input_pixels = int(problem.input_pixels());
    p.input_pitch = int(problem.input_pitch()), p.constant_weights = problem.constant_weights;
    p.aligned_output = problem.group_filters() * size_of(type_) % 16 == 0;
    p.groups = Divisor(problem.groups), p.group_filters = Divisor(problem.group_filters());
    p.pixel_units = Divisor(pixel_units), p.units = int(units), p.steps = ceil_div(p.units, 2);
    p.weights_offset = sizeof(Header) + 2 * p.steps * sizeof(Tap);
    p.weight_pitch = (2 * p.steps + 1) * 16;
    p.slots_offset = p.weights_offset + p.tile_columns * p.weight_pitch;
    p.slot_pitch = int(pixel_units | 1) * 16;
    p.staging_offset = p.slots_offset + int(slots) * p.slot_pitch;
    const int bytes = p.staging_offset + rows_ * staging_pitch(p.tile_columns) * sizeof(float);
    const int resident = std::min(blocks_per_sm(rows_), device.blocks_that_fit(bytes));
    if (resident == 0) return {};
    const int slabs = p.groups.value() * p.column_tiles.value();
    p.tiles = ceil_div(p.pixels, rows_);
    p.tile_step = ceil_div(
        p.tiles, ceil_div(p.tiles, std::max(1, device.multiprocessors * resident / slabs)));
    return Schedule{p, int(slots), p.tile_step * slabs, bytes};
  }

  DataType type_;
  int rows_;
  void (*function_)(Params);
};

template <class T, int... kTilesM> void add_tiles(KernelTable& table) {
  (table.push_back(
       std::make_unique<Kernel>(kDataTypeOf<T>, Block<T, kTilesM>::kRows, conv<T, kTilesM>)),
   ...);
}

}  // namespace
}  // namespace narrow

void add_narrow(KernelTable& table) {
  narrow::add_tiles<__half, 1, 2, 4>(table);
  narrow::add_tiles<__nv_bfloat16, 1, 2, 4>(table);
  narrow::add_tiles<float, 1, 2, 4>(table);
}

}  // namespace onnxfuse

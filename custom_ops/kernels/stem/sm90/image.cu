// The table entries, tiling and cost model of the kernel for an image network's first layer.
#include "core/error.hpp"
#include "kernels/stem/sm90/image.cuh"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace sm90_image {
namespace {

// A band's input is asked of L2 all at once, so the bands in flight must fit there.
constexpr int kMaxBandRows = 32;

struct Variant {
  DataType type;
  int height, stride, slots, columns;
  bool pools;
  int blocks_per_sm;
};

struct Schedule {
  Params params;  // without buffers
  dim3 grid;
  int turns;
};

bool pool_fits(const ConvProblem& problem) {
  for (const Axis& axis : {problem.pool[1], problem.pool[2]})
    if (axis.kernel != 3 || axis.stride != 2 || axis.dilation != 1 || axis.pad > 1) return false;
  return problem.pool[0] == Axis{} && CommonEpilogue(problem.epilogue).only_clamps();
}

bool accepts(const Variant& variant, const ConvProblem& problem) {
  const auto& [depth, height, width] = problem.axes;
  const CommonEpilogue epilogue(problem.epilogue);
  return epilogue.applies() && !epilogue.adds() && problem.type == variant.type &&
         !problem.prologue.any() && !problem.transposed &&
         (problem.type != DataType::kFloat32 || problem.allow_tf32) && problem.aligned &&
         problem.has_32_bit_indices() &&
         problem.input_pixels() * problem.input_pitch() <= UINT32_MAX && problem.groups == 1 &&
         depth == Axis{} && height.kernel == variant.height && height.stride == variant.stride &&
         height.dilation == 1 && width.stride <= 1 << 16 &&
         width.kernel * problem.channels <= 4 * variant.slots &&
         problem.filters * size_of(problem.type) % 16 == 0 && problem.filters <= 4096 &&
         (variant.columns == 32 || problem.filters > 32 || variant.pools) &&
         (variant.pools ? pool_fits(problem) : problem.stages() == 0);
}

std::optional<Schedule> schedule(const Variant& variant, const ConvProblem& problem,
                                 const Device& device) {
  if (!accepts(variant, problem)) return {};
  Schedule plan{};
  Params& p = plan.params;
  const auto& [depth, height, width] = problem.axes;
  p.float_input = problem.input_type == DataType::kFloat32, p.channels = int(problem.channels);
  p.constant_weights = problem.constant_weights;
  p.sample_stride = problem.input_area() * problem.input_pitch();
  p.channel_stride = problem.channels_first_input ? problem.input_area() : 1;
  p.pixel_stride = problem.channels_first_input ? 1 : problem.input_pitch();
  p.row_stride = p.pixel_stride * width.input;
  p.height = int(height.input), p.width = int(width.input);
  p.pad_top = int(height.pad), p.pad_left = int(width.pad);
  p.stride_x = int(width.stride), p.dilation_x = int(width.dilation);
  p.kernel_width = Divisor(width.kernel);
  p.pool_top = int(problem.pool[1].pad), p.pool_left = int(problem.pool[2].pad);
  p.stored_height = int((variant.pools ? problem.pool[1] : height).output);
  p.stored_width = int((variant.pools ? problem.pool[2] : width).output);
  p.strips = Divisor(ceil_div(p.stored_width, variant.pools ? kPooledColumns : 16));

  // The height of band that gives each block the fewest steps. Starting one costs about two.
  const int tiles_n = ceil_div(int(problem.filters), variant.columns);
  const int slots = std::max(1, device.multiprocessors * variant.blocks_per_sm / tiles_n);
  int64_t least = INT64_MAX;
  for (int rows = 1; rows <= std::min(p.stored_height, kMaxBandRows >> variant.pools); ++rows) {
    const int bands = ceil_div(p.stored_height, rows), steps = variant.pools ? 2 * rows + 1 : rows;
    const int items = int(problem.batch) * bands * p.strips.value();
    const int turns = ceil_div(ceil_div(items, 4), slots);
    if (int64_t{turns} * (steps + 2) >= least) continue;
    least = int64_t{turns} * (steps + 2);
    p.band_rows = rows, p.bands = Divisor(bands), p.steps = steps, p.items = items;
    plan.turns = turns, plan.grid = dim3(std::min(ceil_div(items, 4), slots), tiles_n);
  }
  return plan;
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("sm90_image_", tensor_core_name_of(variant.type), "_", variant.height,
                             "s", variant.stride, "_", variant.columns,
                             variant.pools ? "_pool" : "", "_blocks", variant.blocks_per_sm),
                   kMaxPool),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto plan = schedule(variant_, problem, device);
    if (!plan) return {};
    const double steps = plan->turns * (plan->params.steps + 0.57);
    const double blocks = ceil_div<int>(plan->grid.x * plan->grid.y, device.multiprocessors);
    const double loads = variant_.height * variant_.slots * size_of(variant_.type) / 2.0;
    const double step = loads * (problem.channels_first_input ? 4.3 : 4.9) +
                        variant_.columns * (6.8 + 0.06 * loads);
    const double clocks = steps * cost::overlapped(blocks * step, 990 + 12.3 * loads);
    return 1.5 + 2e-4 * blocks * loads * variant_.columns +
           cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Schedule plan = schedule(variant_, problem, device).value();
    Params& p = plan.params;
    p.out = OutputStage(problem, buffers);
    p.input = buffers.input, p.weights = buffers.weights;
    launch(function_, {plan.grid, dim3(kThreads)}, device, stream, p);
  }

 private:
  Variant variant_;
  void (*function_)(Params);
};

template <class T, int kHeight, int kStride, int kSlots, int kColumns, bool kPools = false>
void add_filter(KernelTable& table) {
  for (const int blocks :
       {blocks_per_sm(sizeof(T), kHeight, kColumns), sizeof(T) == 4 && kHeight > 3 ? 1 : 2})
    table.push_back(std::make_unique<Kernel>(
        Variant{kDataTypeOf<T>, kHeight, kStride, kSlots, kColumns, kPools, blocks},
        conv<T, kHeight, kStride, kSlots, kColumns, kPools>));
}

template <class T> void add_filters(KernelTable& table) {
  add_filter<T, 3, 1, 3, 32>(table);
  add_filter<T, 3, 1, 3, 64>(table);
  add_filter<T, 3, 2, 3, 32>(table);
  add_filter<T, 3, 2, 3, 64>(table);
  add_filter<T, 6, 2, 6, 32>(table);
  add_filter<T, 7, 1, 6, 32>(table);
  add_filter<T, 7, 2, 6, 32>(table);
  add_filter<T, 7, 2, 6, 64>(table);
  add_filter<T, 7, 2, 6, 64, true>(table);
}

}  // namespace
}  // namespace sm90_image

void add_sm90_image(KernelTable& table) {
  sm90_image::add_filters<__half>(table);
  sm90_image::add_filters<__nv_bfloat16>(table);
  sm90_image::add_filters<float>(table);
}

}  // namespace onnxfuse

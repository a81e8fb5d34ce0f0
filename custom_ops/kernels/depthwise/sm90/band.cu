// The table entries, tiling and cost model of the banded depthwise kernel.
#include "core/error.hpp"
#include "kernels/depthwise/sm90/band.cuh"
#include "kernels/device/sm90/tensor_map.hpp"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace sm90_band {
namespace {

struct Variant {
  DataType type;
  int height, spans;

  int widest_filter() const { return 4 * spans - 3; }
};

bool accepts(const Variant& variant, const ConvProblem& problem) {
  const auto& [depth, height, width] = problem.axes;
  for (const Axis& axis : {height, width})
    if (axis.stride != 1 || axis.dilation != 1) return false;
  const CommonEpilogue epilogue(problem.epilogue);
  return height.kernel == variant.height && width.kernel <= variant.widest_filter() &&
         depth == Axis{} && problem.type == variant.type && problem.input_type == variant.type &&
         !problem.channels_first_input && !problem.prologue.any() && !problem.transposed &&
         problem.aligned && problem.has_32_bit_indices() && problem.groups == problem.channels &&
         problem.filters == problem.channels && problem.channels % 8 == 0 && epilogue.applies() &&
         !epilogue.adds();
}

// The samples of a 1-D problem are the rows of one image.
ConvProblem as_images(ConvProblem problem) {
  if (problem.axes[1] == Axis{})
    problem.axes[1] = {problem.batch, problem.batch}, problem.batch = 1;
  return problem;
}

struct Schedule {
  Params params;  // without buffers
  int blocks, shared_bytes;
};

Schedule schedule(const Variant& variant, const ConvProblem& problem, const Device& device) {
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
    return teams * (kStages * p.stage_bytes + int(sizeof(Control)));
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
  return {p, ceil_div(ceil_div(p.steps, p.team_steps) * slabs, teams), shared_bytes};
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("sm90_band_", name_of(variant.type), "_", variant.height, "x",
                             variant.widest_filter())),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    if (!accepts(variant_, problem)) return {};
    const Schedule plan = schedule(variant_, as_images(problem), device);
    const Params& p = plan.params;
    const double parts = 1 + (p.team_steps - 1.0) / p.strip_steps.value();
    const double rows = p.team_steps * kStepRows + parts * (variant_.height - 1);
    const double row =
        71.0 + 16.0 * variant_.height * variant_.spans + 60.0 * !problem.epilogue.first.is_clamp();
    const double clocks =
        ceil_div(plan.blocks, device.multiprocessors) * rows * teams_of(variant_.height) * row;
    return 2.4 + 0.13 * variant_.height +
           cost::overlapped(clocks / cost::kClocksPerMicrosecond,
                            1.1 * cost::memory(problem, device));
  }

  void run(const ConvProblem& given, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    const ConvProblem problem = as_images(given);
    Schedule plan = schedule(variant_, problem, device);
    Params& p = plan.params;
    const auto map = [&](const void* data, int64_t pitch, int64_t width, int64_t height, int box) {
      return tiled_map(problem.type, data,
                       {{problem.channels, 1, kChannels},
                        {width, pitch, box},
                        {height, pitch * width, kStepRows},
                        {problem.batch, pitch * width * height, 1 << p.sample_shift}});
    };
    const auto& [depth, height, width] = problem.axes;
    p.input_map = map(buffers.input, p.input_pitch, width.input, height.input, p.box_width);
    p.output_map = map(buffers.output, problem.output_pitch(), width.output, height.output,
                       kColumns >> p.sample_shift);
    p.input = buffers.input, p.weights = buffers.weights, p.bias = buffers.epilogue.bias;
    launch(function_,
           {dim3(plan.blocks), dim3(128 * (teams_of(variant_.height) + 1)), plan.shared_bytes},
           device, stream, p);
  }

 private:
  Variant variant_;
  void (*function_)(Params);
};

template <class T, int kHeight, int kSpans> void add_filter(KernelTable& table) {
  table.push_back(std::make_unique<Kernel>(Variant{kDataTypeOf<T>, kHeight, kSpans},
                                           depthwise_band<T, kHeight, kSpans>));
}

template <class T> void add_filters(KernelTable& table) {
  add_filter<T, 1, 5>(table);
  add_filter<T, 1, 9>(table);
  add_filter<T, 5, 2>(table);
  add_filter<T, 7, 3>(table);
}

}  // namespace
}  // namespace sm90_band

void add_sm90_band(KernelTable& table) {
  sm90_band::add_filters<__half>(table);
  sm90_band::add_filters<__nv_bfloat16>(table);
}

}  // namespace onnxfuse

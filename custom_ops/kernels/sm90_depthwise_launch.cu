// The table entries of the tensor-core depthwise kernels, and their cost model.
#include <set>

#include "conv/cost.hpp"
#include "core/error.hpp"
#include "kernels/launch.cuh"
#include "kernels/sm90_depthwise_schedule.cuh"
#include "kernels/sm90_excite.hpp"
#include "kernels/tensor_map.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

void describe_tensors(const Variant& variant, const ConvProblem& problem,
                      const ConvBuffers& buffers, Schedule& plan) {
  Params& p = plan.params;
  const auto map = [&](const void* data, TensorAxis channels, int64_t pitch, int64_t width,
                       int64_t height, int box_width, int box_height) {
    return tiled_map(problem.type, data,
                     {channels,
                      {width, pitch, box_width},
                      {height, pitch * width, box_height},
                      {problem.batch, pitch * width * height, 1 << p.stacked}});
  };
  const auto& [depth, height, width] = problem.axes;
  const TensorAxis wide{problem.channels, 1, problem.expansion.channels ? 32 : plan.channels};
  const TensorAxis narrow{problem.expansion.channels, 1, p.expand.row_bytes / 2};
  p.input = map(buffers.input, narrow.size ? narrow : wide, problem.input_pitch(), width.input,
                height.input, p.box_width, p.box_height);
  p.output = map(buffers.output, wide, problem.output_pitch(), width.output, height.output,
                 16 >> p.stacked, variant.rows);
  if (narrow.size)
    p.expand.weights = tiled_map(problem.type, buffers.expand.weights,
                                 {narrow, {problem.channels, narrow.size, plan.channels}});
}

double predict_conv(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
                    const Device& device) {
  const Params& p = plan.params;
  const double turns = ceil_div(p.tiles, p.tile_step);
  const double per_sm = ceil_div(plan.blocks, device.multiprocessors) * turns;
  const double unit = variant.rows * (variant.size * variant.size * 0.8 + 8) +
                      (p.expand.products ? p.box_pixels / 16.0 * (5 + 1.5 * p.expand.products) : 0);
  const double clocks = cost::overlapped(per_sm * (plan.channels / 8 * unit + p.box_pixels),
                                         turns * (4 * unit + 400));
  return 2 + cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("sm90_", variant.form == Form::kExpanded ? "expand_" : "",
                             variant.form == Form::kWide ? "groups16_" : "depthwise_",
                             name_of(variant.type), "_", variant.size, "x", variant.size, "s",
                             variant.stride, "_", variant.rows, variant.stacked ? "x8x2x" : "x16x",
                             variant.channels),
                   kExpansion | kExcitation),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto plan = schedule(variant_, problem, device);
    if (!plan) return {};
    const auto gate = problem.excitation.hidden
                          ? predict_excitation(problem, plan->tiles_per_sample(), device)
                          : 0.0;
    if (!gate) return {};
    return predict_conv(variant_, *plan, problem, device) + *gate;
  }

  size_t workspace_bytes(const ConvProblem& problem, const Device& device) const override {
    if (!problem.excitation.hidden) return 0;
    const int tiles = schedule(variant_, problem, device).value().tiles_per_sample();
    return problem.batch * tiles * problem.filters * sizeof(float);
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Schedule plan = schedule(variant_, problem, device).value();
    Params& p = plan.params;
    describe_tensors(variant_, problem, buffers, plan);
    p.out = OutputStage(problem, buffers), p.expand.bias = buffers.expand.bias;
    p.weights = buffers.weights, p.constant_weights = problem.constant_weights;
    p.sums = problem.excitation.hidden ? static_cast<float*>(buffers.workspace) : nullptr;
    p.backwards = !last_launch_went_backwards;
    launch(
        function_,
        {dim3(plan.blocks), dim3(plan.channels * 4), plan.shared_bytes, 1, p.backwards != 0, true},
        device, stream, p);
    if (p.sums) run_excitation(problem, buffers, plan.tiles_per_sample(), device, stream);
  }

 private:
  Variant variant_;
  void (*function_)(Params);
};

}  // namespace

void add_variants(KernelTable& table, const Instance& instance, void (*kernel)(Params)) {
  const int most = 32 * warpgroups_per_sm(instance.size);
  for (const int channels :
       instance.form == Form::kExpanded ? std::set{32, 64, 96, most} : std::set{16, 32, 64})
    table.push_back(std::make_unique<Kernel>(Variant{instance, channels}, kernel));
}

}  // namespace onnxfuse::sm90_depthwise

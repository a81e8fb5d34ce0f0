// The table entries of the tensor-core depthwise kernels, and their cost model.
#include <set>

#include "core/error.hpp"
#include "kernels/depthwise/sm90/excite.hpp"
#include "kernels/depthwise/sm90/schedule.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/device/sm90/tensor_map.hpp"
#include "plan/cost.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

void describe_tensors(const Variant& variant, const ConvProblem& problem,
                      const ConvBuffers& buffers, Schedule& plan) {
  Params& p = plan.params;
  const auto map = [&](const void* data, TensorAxis channels, int64_t pitch, int64_t width,
                       int64_t height, int box_width, int box_height) {
    return tiled_map(problem.type, data,
                     {channels,
                      {width, pitch, box_width, p.dilation.value()},
                      {height, pitch * width, box_height, p.dilation.value()},
                      {problem.batch, pitch * width * height, 1 << p.stacked}});
  };
  const auto& [depth, height, width] = problem.axes;
  const TensorAxis wide{problem.channels, 1, problem.expansion.channels ? 32 : plan.channels};
  const TensorAxis narrow{problem.expansion.channels, 1, p.expand.row_bytes / 2};
  p.input = map(buffers.input, narrow.size ? narrow : wide, problem.input_pitch(), width.input,
                height.input, p.box_width, p.box_height);
  p.output = map(buffers.output, {problem.filters, 1, wide.box}, problem.output_pitch(),
                 width.output, height.output, 16 >> p.stacked, variant.rows);
  if (narrow.size)
    p.expand.weights = tiled_map(problem.type, buffers.expand.weights,
                                 {narrow, {problem.channels, narrow.size, plan.channels}});
}

// Where slabs share cache lines, their blocks must visit a pixel at about the same time, or the
// lines come from memory twice. Long-lived blocks drift apart, so there the blocks are short-lived.
void keep_slabs_together(const Variant& variant, const ConvProblem& problem, Schedule& plan) {
  constexpr int kRun = 4;
  const int long_life = 4 * variant.size;  // tiles; a larger filter takes longer to load
  Params& p = plan.params;
  const bool share_lines = p.slabs.value() > 1 && (problem.filters % 64 || plan.channels < 64);
  if (variant.form == Form::kExpanded || !share_lines || p.tiles <= long_life * p.tile_step) return;
  p.run = kRun, p.tile_step = 1;
  plan.blocks = ceil_div(p.tiles, kRun) * p.slabs.value();
}

// The clocks of one warp's instructions for one tile.
double warp_clocks(const Variant& variant, const Params& p, const ConvProblem& problem) {
  const int depth = variant.form == Form::kWide ? 2 : 1;
  const Epilogue& epilogue = problem.epilogue;
  const double row = 2.0 * variant.size * variant.size * depth + 15.7 +
                     36 * !epilogue.first.is_clamp() + 76 * !epilogue.is_common() +
                     4.2 * (problem.excitation.hidden > 0);
  const double load = variant.stride == 1 ? 7.5 : variant.form == Form::kExpanded ? 15 : 12;
  const double clocks = 101 + variant.rows * row + load * p.box_height * variant.size * depth;
  if (variant.form != Form::kExpanded) return clocks;
  const Activation& activation = problem.expansion.activation;
  const double block = 40.5 + 45 * !activation.is_clamp() +
                       27 * (activation.kind == ActivationKind::kSilu) + 26.7 * p.expand.products;
  return clocks + 15.5 + ceil_div(p.box_pixels, 64) * block;
}

double predict_conv(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
                    const Device& device) {
  const Params& p = plan.params;
  const bool expands = variant.form == Form::kExpanded;
  const double turns = ceil_div(p.tiles, p.tile_step),
               resident = ceil_div(plan.blocks, device.multiprocessors);
  const double groups = plan.channels / 32.0, warp = warp_clocks(variant, p, problem);
  const double used = double(problem.filters) / (p.slabs.value() * plan.channels);
  const double arithmetic = resident * turns * groups * warp * (0.88 + 0.12 * used);
  const double copies = resident * turns *
                        (1.14 * p.box_pixels * (expands ? p.expand.chunks : 1) +
                         0.0167 * p.copy_bytes + 58 * variant.rows * (expands ? groups : 1));
  const double chain = turns * (2.1 * warp + 517 + (p.stages == 1 ? 0.0048 * p.copy_bytes : 0));
  const double narrowness = !expands && p.slabs.value() > 1 ? 16.0 / plan.channels : 0;
  const double rereads = expands ? 1.25 : 1.0 * p.box_height / (variant.rows * variant.stride);
  const double memory = cost::memory(problem, device) * (0.55 + 0.1 * narrowness + 0.2 * rereads);
  const double start = 1.54 + 0.04 * variant.rows + 0.57 * expands +
                       0.29 * (plan.shared_bytes * resident > 114000) +
                       8.6e-4 * resident * groups * variant.size * variant.size;
  const auto smooth_max = [](auto... times) { return std::pow((std::pow(times, 4) + ...), 0.25); };
  return start +
         smooth_max(smooth_max(arithmetic, copies, chain) / cost::kClocksPerMicrosecond, memory);
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("sm90_", variant.form == Form::kExpanded ? "expand_" : "",
                             variant.form == Form::kWide ? "groups16_" : "depthwise_",
                             variant.form == Form::kRectified ? "relu_" : "", name_of(variant.type),
                             "_", variant.size, "x", variant.size, "s", variant.stride, "_",
                             variant.rows, variant.stacked ? "x8x2x" : "x16x", variant.channels),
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
    keep_slabs_together(variant_, problem, plan);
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

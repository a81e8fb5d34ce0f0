// The table entries, tiling and cost model of the tensor-core depthwise kernel.
#include "conv/cost.hpp"
#include "core/error.hpp"
#include "kernels/launch.cuh"
#include "kernels/sm90_depthwise_params.cuh"
#include "kernels/sm90_excite.hpp"
#include "kernels/tensor_map.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

struct Variant : Instance {
  int channels;  // of a slab
};

struct Schedule {
  Params params;  // without buffers
  int blocks, blocks_per_sm, shared_bytes;
};

bool accepts(const Variant& variant, const ConvProblem& problem) {
  const int64_t group = problem.group_channels(), narrow = problem.expansion.channels;
  for (const Axis& axis : {problem.axes[1], problem.axes[2]})
    if (axis.kernel != variant.size || axis.stride != variant.stride || axis.dilation != 1)
      return false;
  if ((variant.form == Form::kExpanded) != (narrow > 0) || narrow % 8 != 0 || narrow > 512 ||
      problem.expansion.activation.kind == ActivationKind::kPRelu)
    return false;
  return problem.type == variant.type && problem.input_type == variant.type &&
         !problem.channels_first_input && !problem.prologue.any() && !problem.transposed &&
         problem.aligned && problem.has_32_bit_indices() && problem.axes[0] == Axis{} &&
         problem.filters == problem.channels && problem.channels % 8 == 0 &&
         (variant.form == Form::kWide ? group == 16 : 8 % group == 0) &&
         (variant.channels == 16 || problem.channels > variant.channels / 2);
}

// The narrow input comes first in shared memory, then the weights, then the one stage.
void plan_expansion(const Variant& variant, const ConvProblem& problem, Params& p) {
  Expand& e = p.expand;
  const int bytes = int(problem.expansion.channels) * 2;
  e.row_bytes = bytes <= 32 ? 32 : round_up(bytes, 64) % 128 ? 64 : 128;
  e.chunks = ceil_div(bytes, e.row_bytes), e.products = ceil_div(bytes, 32);
  e.input_chunk_bytes = round_up(p.box_pixels * e.row_bytes, 1024);
  e.weight_chunk_bytes = variant.channels * e.row_bytes;
  e.weights_offset = e.chunks * e.input_chunk_bytes;
  e.activation = problem.expansion.activation, e.clamp = Clamp(e.activation);
  e.height = int(problem.axes[1].input), e.width = int(problem.axes[2].input);
  e.box_width = Divisor(p.box_width), e.box_height = Divisor(p.box_height);
  p.copy_bytes = e.chunks * p.box_pixels * e.row_bytes;
  // The last product reads up to 63 pixels too many, from the weights and the stage.
  p.stages_offset = e.weights_offset + e.chunks * e.weight_chunk_bytes;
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
  p.box_pixels = (p.box_width * p.box_height) << p.stacked;
  p.copy_bytes = p.box_pixels * p.row_bytes;
  p.stage_bytes = round_up(round_up(p.box_pixels, 16) * p.row_bytes, 1024);
  p.staging_bytes = round_up(16 * variant.rows * p.row_bytes, 1024);
  const bool expands = variant.form == Form::kExpanded;
  if (expands) plan_expansion(variant, problem, p);
  const int slabs = ceil_div(int(problem.channels), variant.channels);
  p.slabs = Divisor(slabs);
  p.tiles_x = Divisor(ceil_div(width, 16 >> p.stacked));
  p.tiles_y = Divisor(ceil_div(height, variant.rows));
  p.tiles = p.tiles_x.value() * p.tiles_y.value() * ceil_div(p.batch, 1 << p.stacked);

  // One stage if every tile can have a resident block of its own, else two.
  const int by_registers = blocks_per_sm(variant.size) * 64 / variant.channels;
  for (p.stages = 1;; ++p.stages) {
    p.staging_offset = p.stages_offset + p.stages * p.stage_bytes;
    p.barriers_offset = p.staging_offset + p.stages * p.staging_bytes;
    plan.shared_bytes = p.barriers_offset + 2 * int(sizeof(Barrier));
    plan.blocks_per_sm = std::min(by_registers, (device.shared_bytes_per_block + 1024) /
                                                    (round_up(plan.shared_bytes, 128) + 1024));
    if (plan.blocks_per_sm == 0) return {};
    const int per_slab = std::max(1, device.multiprocessors * plan.blocks_per_sm / slabs);
    p.tile_step = ceil_div(p.tiles, ceil_div(p.tiles, per_slab));
    if (expands || p.stages == 2 || p.tile_step == p.tiles) break;
  }
  plan.blocks = p.tile_step * slabs;
  return plan;
}

int tiles_per_sample(const Params& p) { return p.tiles_x.value() * p.tiles_y.value(); }

void describe_tensors(const Variant& variant, const ConvProblem& problem,
                      const ConvBuffers& buffers, Params& p) {
  const auto map = [&](const void* data, TensorAxis channels, int64_t pitch, int64_t width,
                       int64_t height, int box_width, int box_height) {
    return tiled_map(problem.type, data,
                     {channels,
                      {width, pitch, box_width},
                      {height, pitch * width, box_height},
                      {problem.batch, pitch * width * height, 1 << p.stacked}});
  };
  const auto& [depth, height, width] = problem.axes;
  const TensorAxis wide{problem.channels, 1, variant.channels};
  const TensorAxis narrow{problem.expansion.channels, 1, p.expand.row_bytes / 2};
  p.input = map(buffers.input, narrow.size ? narrow : wide, problem.input_pitch(), width.input,
                height.input, p.box_width, p.box_height);
  p.output = map(buffers.output, wide, problem.output_pitch(), width.output, height.output,
                 16 >> p.stacked, variant.rows);
  if (narrow.size)
    p.expand.weights = tiled_map(problem.type, buffers.expand.weights,
                                 {narrow, {problem.channels, narrow.size, variant.channels}});
}

double predict_conv(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
                    const Device& device) {
  const Params& p = plan.params;
  const double turns = ceil_div(p.tiles, p.tile_step);
  const double per_sm = ceil_div(plan.blocks, device.multiprocessors) * turns;
  const double unit = variant.rows * (variant.size * variant.size * 0.8 + 8) +
                      (p.expand.products ? p.box_pixels / 16.0 * (5 + 1.5 * p.expand.products) : 0);
  const double clocks = cost::overlapped(per_sm * (variant.channels / 8 * unit + p.box_pixels),
                                         turns * (4 * unit + 400));
  return 2 + cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
}

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text("sm90_", variant.form == Form::kExpanded ? "expand_" : "",
                             variant.form == Form::kWide ? "groups16_" : "depthwise_",
                             name_of(variant.type), "_", variant.size, "x", variant.size, "s",
                             variant.stride, "_", variant.rows, "x16x", variant.channels),
                   kExpansion | kExcitation),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    const auto plan = schedule(variant_, problem, device);
    if (!plan) return {};
    const auto gate = problem.excitation.hidden
                          ? predict_excitation(problem, tiles_per_sample(plan->params), device)
                          : 0.0;
    if (!gate) return {};
    return predict_conv(variant_, *plan, problem, device) + *gate;
  }

  size_t workspace_bytes(const ConvProblem& problem, const Device& device) const override {
    if (!problem.excitation.hidden) return 0;
    const int tiles = tiles_per_sample(schedule(variant_, problem, device).value().params);
    return problem.batch * tiles * problem.filters * sizeof(float);
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Schedule plan = schedule(variant_, problem, device).value();
    Params& p = plan.params;
    describe_tensors(variant_, problem, buffers, p);
    p.out = OutputStage(problem, buffers), p.expand.bias = buffers.expand.bias;
    p.weights = buffers.weights, p.constant_weights = problem.constant_weights;
    p.sums = problem.excitation.hidden ? static_cast<float*>(buffers.workspace) : nullptr;
    p.backwards = !last_launch_went_backwards;
    launch(function_,
           {dim3(plan.blocks), dim3(variant_.channels * 4), plan.shared_bytes, 1, p.backwards != 0},
           device, stream, p);
    if (p.sums) run_excitation(problem, buffers, tiles_per_sample(p), device, stream);
  }

 private:
  Variant variant_;
  void (*function_)(Params);
};

}  // namespace

void add_variants(KernelTable& table, const Instance& instance, void (*kernel)(Params)) {
  for (const int channels : {64, 32, 16})
    if (channels > 16 || instance.form != Form::kExpanded)  // wgmma needs four warps
      table.push_back(std::make_unique<Kernel>(Variant{instance, channels}, kernel));
}

}  // namespace onnxfuse::sm90_depthwise

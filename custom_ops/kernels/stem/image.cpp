#include <algorithm>

#include "core/error.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/stem/image.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::image {
namespace {

// A band's input is asked of L2 all at once, so the bands in flight must fit there.
constexpr int kMaxBandRows = 32;

bool pool_fits(const ConvProblem& problem, const ConvProblem& pool) {
  for (const Axis& axis : {pool.axes[1], pool.axes[2]})
    if (axis.kernel != 3 || axis.stride != 2 || axis.pad > 1) return false;
  return CommonEpilogue(problem.epilogue).only_clamps();
}

bool accepts(const Variant& variant, const ConvProblem& problem) {
  const auto& [depth, height, width] = problem.axes;
  const bool converts = problem.prologue.any() || problem.types.input == DataType::kUInt8 ||
                        problem.types.output == DataType::kUInt8;
  if (variant.strip && (width.kernel != 7 || width.stride != 2 || width.dilation != 1))
    return false;
  return converts == variant.converts && problem.prologue.activation.is_clamp() &&
         problem.input_pixels() * problem.input_pitch() <= UINT32_MAX &&
         height.kernel == variant.height && height.stride == variant.stride &&
         height.dilation == 1 && width.stride <= 1 << 16 &&
         width.kernel * problem.channels <= 4 * variant.slots &&
         problem.filters * size_of(variant.type) % 16 == 0 && problem.filters <= 4096 &&
         (variant.columns == 32 || problem.filters > 32 || variant.pools);
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  const ConvProblem& last = variant.pools ? block.steps.back().layer : problem;
  if (!accepts(variant, problem) || (variant.pools && !pool_fits(problem, last))) return {};
  Schedule plan{};
  Params& p = plan.params;
  const auto& [depth, height, width] = problem.axes;
  p.float_input = problem.types.input == DataType::kFloat32, p.channels = int(problem.channels);
  p.constant_weights = problem.constant_weights;
  p.sample_stride = problem.input_area() * problem.input_pitch();
  p.channel_stride = problem.channels_first_input ? problem.input_area() : 1;
  p.pixel_stride = problem.channels_first_input ? 1 : problem.input_pitch();
  p.row_stride = p.pixel_stride * width.input;
  p.height = int(height.input), p.width = int(width.input);
  p.pad_top = int(height.pad), p.pad_left = int(width.pad);
  p.stride_x = int(width.stride), p.dilation_x = int(width.dilation);
  p.pad_mode = problem.pad_mode;
  p.kernel_width = Divisor(width.kernel);
  if (variant.pools) p.pool_top = int(last.axes[1].pad), p.pool_left = int(last.axes[2].pad);
  p.stored_height = int(last.axes[1].output);
  p.stored_width = int(last.axes[2].output);
  p.strips = Divisor(ceil_div(p.stored_width, variant.pools ? kPooledColumns : 16));
  // Such a strip's first pooled column lacks its left neighbour, unless that is padding.
  if (variant.strip)
    p.strips = Divisor(std::max(1, ceil_div(p.stored_width - p.pool_left, variant.strip / 2 - 1)));
  const int together = variant.strip ? 1 : kThreads / 32;

  // The height of band that gives each block the fewest steps. Starting one costs about two.
  const int tiles_n = ceil_div(int(problem.filters), variant.columns);
  const int slots = std::max(1, device.multiprocessors * variant.blocks_per_sm / tiles_n);
  int64_t least = INT64_MAX;
  for (int rows = 1; rows <= std::min(p.stored_height, kMaxBandRows >> variant.pools); ++rows) {
    const int bands = ceil_div(p.stored_height, rows), steps = variant.pools ? 2 * rows + 1 : rows;
    const int items = int(problem.batch) * bands * p.strips.value();
    const int turns = ceil_div(ceil_div(items, together), slots);
    if (int64_t{turns} * (steps + 2) >= least) continue;
    least = int64_t{turns} * (steps + 2);
    p.band_rows = rows, p.bands = Divisor(bands), p.steps = steps, p.items = items;
    plan.turns = turns, plan.grid = dim3(std::min(ceil_div(items, together), slots), tiles_n);
  }
  plan.parts = block.makes_norm() * p.bands.value() * p.strips.value();
  plan.workspace_bytes = problem.batch * problem.filters * plan.parts * sizeof(PartialSums);
  return plan;
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  Params& p = plan.params;
  p.out = OutputStage(problem, buffers);
  if (variant.pools) p.out.output = block.steps.back().buffers.output();
  p.input = buffers.get(Operand::kX), p.weights = buffers.get(Operand::kW);
  p.byte_input = problem.types.input == DataType::kUInt8;
  p.byte_output = problem.types.output == DataType::kUInt8;
  p.has_prologue = problem.prologue.any();
  p.input_scale = buffers.get<float>(Operand::kInputScale);
  p.input_shift = buffers.get<float>(Operand::kInputShift);
  p.input_clamp = Clamp(problem.prologue.activation);
  p.output_grid = ByteGrid(problem.quantization.output);
  if (plan.parts) p.partials = static_cast<PartialSums*>(queue.workspace);
  launch(variant.function, {plan.grid, dim3(kThreads)}, queue.device, queue.stream, p);
  if (plan.parts)
    finish_norm(statistics_of(block.steps.back()), {p.partials, plan.parts, 1}, queue.device,
                queue.stream);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  using enum Feature;
  const Features operands = {on_tensor_cores(variant.type), kVariableWeights};
  Pattern pattern = {{operands | kUserInput | kInputRange | kPlanarWindow | kCommonEpilogue,
                      {.stored = !variant.pools}}};
  if (takes_pad_modes(variant.stride)) pattern[0].features = pattern[0].features | kEveryPadding;
  if (variant.converts)
    pattern[0].features =
        pattern[0].features | kByteEnds | Features{kInputAffine, kInputActivation};
  Features pool = operands | Features{kGroups, kWindow, kStride, kZeroPadding};
  pool.add(kInt8, variant.converts);
  if (variant.pools) pattern.push_back({pool, {StepKind::kMaxPool, 1}});
  std::vector<Pattern> patterns = {pattern};
  if (!variant.converts && makes_norms(size_of(variant.type), variant.height, variant.stride))
    patterns.push_back({pattern[0], kNormStep});
  table.add({join_text(name_of(variant.family), "_image_", tensor_core_name_of(variant.type), "_",
                       variant.height, "s", variant.stride, "_", variant.columns,
                       variant.pools ? "_pool" : "", variant.converts ? "_converting" : "",
                       variant.strip ? "_strip" : "_blocks",
                       variant.strip ? variant.strip : variant.blocks_per_sm),
             variant.family == Family::kSm90 ? Abilities{Ability::kWgmma} : mma_for(variant.type),
             patterns},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::image

#include <algorithm>

#include "core/error.hpp"
#include "kernels/depthwise/schedule.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"

namespace onnxfuse::depthwise {
namespace {

bool expansion_fits(const ConvProblem& expansion) {
  return expansion.is_pointwise() && expansion.channels % 8 == 0 && expansion.channels <= 512 &&
         CommonEpilogue(expansion.epilogue).applies_to_pairs();
}

bool accepts(const Shape& shape, int channels, const Block& block) {
  const ConvProblem& problem = block.layer();
  const bool expands = shape.form == Form::kExpanded;
  const int64_t group = problem.group_channels(), dilation = problem.axes[2].dilation;
  for (const Axis& axis : {problem.axes[1], problem.axes[2]})
    if (axis.kernel != shape.size || axis.stride != shape.stride || axis.dilation != dilation)
      return false;
  if (dilation > 1 && (dilation > 8 || shape.stride > 1)) return false;
  if (problem.filters != problem.channels && (group > 1 || block.size() > 1)) return false;
  if (expands && !expansion_fits(expansion_of(block).layer)) return false;
  if (shape.form == Form::kRectified && problem.prologue.activation.kind != ActivationKind::kRelu)
    return false;
  if (shape.form == Form::kBytes)
    return problem.channels % 16 == 0 && 16 % group == 0 && problem.filters == problem.channels &&
           (channels == 32 || problem.filters > channels / 2);
  return problem.channels % 8 == 0 && (shape.form == Form::kWide ? group == 16 : 8 % group == 0) &&
         (channels == (expands ? 32 : 16) || problem.filters > channels / 2);
}

}  // namespace

std::string name_of(const Shape& shape, int channels) {
  return join_text(shape.form == Form::kExpanded ? "expand_" : "",
                   shape.form == Form::kWide ? "groups16_" : "depthwise_",
                   shape.form == Form::kRectified ? "relu_" : "", onnxfuse::name_of(shape.type),
                   "_", shape.size, "x", shape.size, "s", shape.stride, "_", shape.rows,
                   shape.stacked ? "x8x2x" : "x16x", channels);
}

Pattern with_gate(Pattern pattern, Features operands) {
  using enum Feature;
  const Features dense = operands | Features{kBias, kActivation, kUncommonEpilogue};
  pattern.insert(pattern.end(),
                 {{operands | Features{kGroups, kWindow}, {StepKind::kMean, 1, 0, false}},
                  {dense, {.input = 1, .stored = false}},
                  {dense, {.input = 1}}});
  return pattern;
}

std::vector<Pattern> patterns_of(const Shape& shape, Features epilogue) {
  using enum Feature;
  if (shape.form == Form::kBytes) return {{{kQuantizedEpilogue | kPlanarWindow | kGroups}}};
  const Features operands = {on_tensor_cores(shape.type), kVariableWeights};
  const Features sum = operands | Features{kInputRange, kGroups, kWindow, kStride, kZeroPadding};
  const Features alone = sum | kDilation | epilogue, in_block = sum | kCommonEpilogue;
  if (shape.form == Form::kRectified) return {{{alone | kInputActivation}}};
  if (shape.form != Form::kExpanded) return {{{alone}}, with_gate({{in_block}}, operands)};
  const Pattern expanded = {
      {operands | Features{kInputRange, kBias, kActivation}, {.stored = false}},
      {in_block, {.input = 1}}};
  return {expanded, with_gate(expanded, operands)};
}

std::optional<Tiling> divide(const Shape& shape, int channels, const Block& block) {
  if (!accepts(shape, channels, block)) return {};
  const ConvProblem& problem = block.layer();
  const bool expands = shape.form == Form::kExpanded;
  Tiling p{};
  const int dilation = int(problem.axes[2].dilation), filters = int(problem.filters);
  const int width = ceil_div(int(problem.axes[2].output), dilation);
  const int height = ceil_div(int(problem.axes[1].output), dilation);
  p.dilation = Divisor(dilation), p.multiplier = Divisor(filters / problem.channels);
  p.batch = int(problem.batch), p.group_channels = int(problem.group_channels());
  p.pad_top = int(problem.axes[1].pad), p.pad_left = int(problem.axes[2].pad);
  // Stacked strips read more margin, so they have to save a tenth of the tiles.
  p.stacked = expands ? shape.stacked
                      : 1.1 * ceil_div(width, 8) * ceil_div(p.batch, 2) <
                            1.0 * ceil_div(width, 16) * p.batch;
  p.box_width = reach(16 >> p.stacked, shape.size, shape.stride);
  p.box_height = reach(shape.rows, shape.size, shape.stride);
  p.box_pixels = (p.box_width * p.box_height) << p.stacked;
  const int slabs = ceil_div(filters, channels);
  p.row_bytes = size_of(shape.type) * (expands ? round_up(ceil_div(filters, slabs), 32) : channels);
  p.slabs = Divisor(slabs);
  p.tiles_x = Divisor(dilation * ceil_div(width, 16 >> p.stacked));
  p.tiles_y = Divisor(dilation * ceil_div(height, shape.rows));
  if (1.0 * p.tiles_x.value() * p.tiles_y.value() * p.batch > 1 << 30) return {};
  p.tiles = p.tiles_per_sample() * ceil_div(p.batch, 1 << p.stacked);
  return p;
}

Borders borders_of(const ConvProblem& problem) {
  const auto padded = [](const Axis& axis) {
    return reach(int(axis.output), int(axis.kernel), int(axis.stride)) - int(axis.pad);
  };
  const auto& [depth, height, width] = problem.axes;
  return {int(height.input), int(width.input), padded(height), padded(width)};
}

int share_out(Tiling& p, int resident_blocks) {
  const int per_slab = std::max(1, resident_blocks / p.slabs.value());
  p.tile_step = ceil_div(p.tiles, ceil_div(p.tiles, per_slab));
  return p.tile_step * p.slabs.value();
}

void keep_slabs_together(const Shape& shape, const ConvProblem& problem, Tiling& p, int& blocks) {
  constexpr int kRun = 4;
  const int long_life = 4 * shape.size;  // tiles; a larger filter takes longer to load
  const bool share_lines =
      p.slabs.value() > 1 && (problem.filters * size_of(shape.type) % 128 || p.row_bytes < 128);
  if (shape.form == Form::kExpanded || !share_lines || p.tiles <= long_life * p.tile_step) return;
  p.run = kRun, p.tile_step = 1;
  blocks = ceil_div(p.tiles, kRun) * p.slabs.value();
}

void bind(Tiling& p, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  p.out = OutputStage(problem, buffers), p.weights = buffers.get(Operand::kW);
  p.constant_weights = block.has_constant_weights();
  p.sums = has_gate(block) ? static_cast<float*>(queue.workspace) : nullptr;
  p.backwards = !last_launch_went_backwards;
}

}  // namespace onnxfuse::depthwise

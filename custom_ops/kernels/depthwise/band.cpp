#include "kernels/depthwise/band.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "kernels/epilogue/features.hpp"

namespace onnxfuse::band {
namespace {

bool accepts(const Shape& shape, const ConvProblem& problem) {
  return problem.axes[1].kernel == shape.height &&
         problem.axes[2].kernel <= shape.widest_filter() && problem.groups == problem.channels &&
         problem.filters == problem.channels && problem.channels % 8 == 0;
}

}  // namespace

std::string name_of(const Shape& shape) {
  return join_text("band_", onnxfuse::name_of(shape.type), "_", shape.height, "x",
                   shape.widest_filter());
}

Features features_of(const Shape& shape) {
  using enum Feature;
  const Features sum = {on_tensor_cores(shape.type), kInputRange, kGroups, kWindow, kZeroPadding};
  return sum | kVariableWeights | kCommonEpilogue;
}

ConvProblem as_images(ConvProblem problem) {
  if (problem.axes[1] == Axis{})
    problem.axes[1] = {problem.batch, problem.batch}, problem.batch = 1;
  return problem;
}

std::optional<Strips> divide(const Shape& shape, const ConvProblem& layer,
                             const std::function<bool(const Strips&)>& fits) {
  if (!accepts(shape, layer)) return {};
  const ConvProblem problem = as_images(layer);
  const auto& [depth, height, width] = problem.axes;
  Strips p{.epilogue = CommonEpilogue(problem.epilogue),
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
  const auto lay_out = [&](int shift) -> const Strips& {
    p.sample_shift = shift;
    p.box_width = (kColumns >> shift) + 4 * (shape.spans - 1);
    return p;
  };
  // Narrow strips read more margin, so they have to save a tenth of the work, and to fit.
  int best = 0;
  for (const int shift : {1, 2})
    if (1.1 * strips(shift) < strips(best) && fits(lay_out(shift))) best = shift;
  lay_out(best);
  p.slabs = Divisor(ceil_div(p.channels, kChannels)), p.strips_across = Divisor(across(best));
  p.strip_steps = Divisor(ceil_div(int(height.output), kStepRows));
  p.steps = strips(best) * p.strip_steps.value();
  return p;
}

int share_out(Strips& p, int resident_teams) {
  p.team_steps = ceil_div(p.steps, std::max(1, resident_teams / p.slabs.value()));
  return ceil_div(p.steps, p.team_steps) * p.slabs.value();
}

double rows_of_team(const Shape& shape, const Strips& p) {
  const double parts = 1 + (p.team_steps - 1.0) / p.strip_steps.value();
  return p.team_steps * kStepRows + parts * (shape.height - 1);
}

void bind(Strips& p, const ConvBuffers& buffers) {
  p.input = buffers.get(Operand::kX), p.weights = buffers.get(Operand::kW);
  p.bias = buffers.get<float>(Operand::kB);
}

}  // namespace onnxfuse::band

#include "kernels/epilogue/byte_stage.hpp"

#include <utility>

#include "ops/bytes/borders.hpp"
#include "ops/conv_buffers.hpp"

namespace onnxfuse {
namespace {

// Adding an odd zero point before the rounding would send ties the other way. Counted down from
// 255 it is even, and flipping a byte's bits counts it up again.
ByteStage::Line steps_on(const Grid& grid) {
  if (grid.zero % 2) return {-1 / grid.scale, float(255 - grid.zero)};
  return {1 / grid.scale, float(grid.zero)};
}

Clamp along(const ByteStage::Line& line, Clamp clamp) {
  for (float* bound : {&clamp.low, &clamp.high}) *bound = *bound * line.slope + line.offset;
  if (line.slope < 0) std::swap(clamp.low, clamp.high);
  return clamp;
}

}  // namespace

// Each bound costs an instruction for every sum. So clamps that follow each other become one, and
// the last one leaves to saturation what that does anyway.
ByteStage::ByteStage(const ConvProblem& problem, const ConvBuffers& buffers)
    : inner(problem.quantization.after),
      last(problem.epilogue.second),
      residual(problem.quantization.residual),
      bias(buffers.get<uint32_t>(Operand::kB)),
      scales(buffers.get<float>(Operand::kWScale)),
      kind(problem.epilogue.first.kind),
      before(problem.quantization.before),
      border_bias(buffers.get<uint32_t>(Operand::kBorderB)) {
  const bool halves = problem.types.output == DataType::kFloat16;
  const bool curves = !problem.epilogue.first.is_clamp();
  const bool adds = problem.epilogue.residual != Residual::kNone;
  if (!curves) inner = before.then(Clamp(problem.epilogue.first)).then(inner);
  if (!adds) last = std::exchange(inner, {}).then(last);
  const Line line = halves ? Line{} : steps_on(problem.quantization.output);
  (curves ? of_curve : of_sums) = line;
  flip = line.slope < 0 ? ~0u : 0;
  inner = along(line, inner), last = along(line, last), residual.scale *= line.slope;
  parts = kCurve * curves | kCurveClamp * (curves && before != Clamp{}) | kResidual * adds |
          kInnerClamp * (inner != Clamp{}) | kLowClamp * (last.low > (halves ? -INFINITY : 0.5f)) |
          kHighClamp * (halves ? last.high < INFINITY : last.high <= 254.5f) | kHalves * halves;
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = problem.axes[i];
    const int64_t overhang = (axis.kernel - 1) * axis.dilation - axis.pad + 1 - axis.input;
    borders[i] = {int(axis.stride), int(axis.pad), int(overhang), int(border_counts(axis)),
                  Divisor(axis.dilation)};
  }
}

}  // namespace onnxfuse

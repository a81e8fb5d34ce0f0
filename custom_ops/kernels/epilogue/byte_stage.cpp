#include "kernels/epilogue/byte_stage.hpp"

#include <utility>

#include "ops/bytes/borders.hpp"
#include "ops/conv_buffers.hpp"

namespace onnxfuse {

// Each bound costs an instruction for every sum. So clamps that follow each other become one, and
// the last one leaves to saturation what that does anyway.
ByteStage::ByteStage(const ConvProblem& problem, const ConvBuffers& buffers)
    : scales(buffers.get<float>(Operand::kWScale)),
      border_bias(buffers.get<uint32_t>(Operand::kBorderB)),
      before(problem.quantization.before),
      after(problem.quantization.after),
      last(problem.epilogue.second),
      kind(problem.epilogue.first.kind),
      stores_halves(problem.types.output == DataType::kFloat16),
      residual(problem.quantization.residual),
      output(problem.quantization.output) {
  if (problem.epilogue.first.is_clamp()) {
    after = std::exchange(before, {}).then(Clamp(problem.epilogue.first)).then(after);
    kind = ActivationKind::kIdentity;
  }
  if (problem.epilogue.residual == Residual::kNone) last = std::exchange(after, {}).then(last);
  if (const Grid& grid = problem.quantization.output; !stores_halves) {
    if (grid.byte_for(last.low) == 0) last.low = -INFINITY;
    if (grid.byte_for(last.high) == 255) last.high = INFINITY;
  }
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = problem.axes[i];
    const int64_t overhang = (axis.kernel - 1) * axis.dilation - axis.pad + 1 - axis.input;
    borders[i] = {int(axis.stride), int(axis.pad), int(overhang), int(border_counts(axis)),
                  Divisor(axis.dilation)};
  }
}

}  // namespace onnxfuse

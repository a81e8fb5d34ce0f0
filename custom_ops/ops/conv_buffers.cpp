#include "ops/conv_buffers.hpp"

namespace onnxfuse {

Extent extent_of(const ConvProblem& p, Operand operand) {
  using enum Operand;
  const auto floats = [](bool used, int64_t count) {
    return Extent{DataType::kFloat32, used * count};
  };
  switch (operand) {
    case kX:
      return {p.types.input, p.input_pixels() * p.input_pitch()};
    case kW:
      return {p.types.weights, p.filters * p.taps() * p.group_channels()};
    case kB:
      return floats(p.biased, p.filters);
    case kZ:
      return {p.types.output,
              (p.epilogue.residual != Residual::kNone) * p.output_pixels() * p.residual_pitch()};
    case kScale:
    case kShift:
      return floats(p.epilogue.affine, p.filters);
    case kSlope:
      return floats(p.epilogue.first.kind == ActivationKind::kPRelu, p.filters);
    case kSlope2:
      return floats(p.epilogue.second.kind == ActivationKind::kPRelu, p.filters);
    case kInputScale:
    case kInputShift:
      return floats(p.prologue.affine, p.channels);
    case kInputGate:
      return {p.types.weights, p.prologue.gate * p.batch * p.channels};
    case kY:
      return {p.types.output, p.output_pixels() * p.output_pitch()};
  }
  __builtin_unreachable();
}

bool all_aligned(const ConvProblem& problem, const ConvBuffers& buffers) {
  // Kernels count gaps in 16 bytes of the weights' type, which is never the wider one.
  uintptr_t bits = (problem.input_gap | problem.residual_gap | problem.output_gap) *
                   size_of(problem.types.weights);
  for (const void* address : buffers.addresses) bits |= reinterpret_cast<uintptr_t>(address);
  return bits % 16 == 0;
}

}  // namespace onnxfuse

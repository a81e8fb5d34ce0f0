#include "ops/conv_buffers.hpp"

#include "ops/bytes/borders.hpp"

namespace onnxfuse {

Extent extent_of(const ConvProblem& p, Operand operand) {
  using enum Operand;
  const auto floats = [](bool used, int64_t count) {
    return Extent{DataType::kFloat32, used * count};
  };
  const bool scales = p.types.is_quantized() && p.types.output != DataType::kInt32;
  switch (operand) {
    case kX:
      return {p.types.input, p.input_pixels() * p.input_pitch()};
    case kW:
      return {p.types.weights, p.filters * p.taps() * p.group_channels()};
    case kB:
      if (p.types.is_quantized()) return {DataType::kInt32, scales * p.filters};
      return floats(p.biased, p.filters);
    case kBorderB:
      return {DataType::kInt32, p.quantization.borders * border_rows(p) * p.filters};
    case kWScale:
      return floats(scales, p.filters);
    case kZ:
      return {p.quantization.summed ? DataType::kInt32 : p.types.weights,
              (p.epilogue.residual != Residual::kNone) * p.output_pixels() * p.residual_pitch()};
    case kScale:
    case kShift:
      return floats(p.epilogue.affine, p.filters);
    case kSlope:
      return floats(p.epilogue.first.has_slope(), p.filters);
    case kSlope2:
      return floats(p.epilogue.second.has_slope(), p.filters);
    case kInputScale:
    case kInputShift:
      return floats(p.prologue.affine, p.channels);
    case kInputGate:
      return {p.types.weights, p.prologue.gate * p.batch * p.channels};
    case kInputNorm:
      return floats(p.prologue.norm, p.batch * 2 * p.channels);
    case kFrequency:
      return floats(p.epilogue.first.is_snake(), p.filters);
    case kFrequency2:
      return floats(p.epilogue.second.is_snake(), p.filters);
    case kInputSlope:
    case kInputFrequency:
      return floats(p.prologue.activation.is_snake(), p.channels);
    case kSampleScale:
    case kSampleShift:
      return {p.types.weights, 0};
    case kY:
      return {p.types.output, p.output_pixels() * p.store.phases() * p.stored_pitch()};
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

ConvProblem with_prepared_input(ConvProblem problem) {
  if (problem.types.is_quantized()) return problem;
  problem.types.input = problem.types.weights;
  problem.channels_first_input = false;
  problem.prologue = {};
  problem.input_gap = 0;
  for (int i = 0; i < 3 && problem.pad_mode != PadMode::kZeros; ++i) {
    const auto [before, after] = problem.margins(i);
    Axis& axis = problem.axes[i];
    axis.input += before + after;
    axis.pad += problem.transposed ? before * axis.stride : -before;
  }
  problem.pad_mode = PadMode::kZeros;
  return problem;
}

Requantize ResultStore::as_requantize() const {
  return {.input_type = problem.types.weights,
          .output_type = problem.types.output,
          .output_grid = problem.quantization.output,
          .pixels = problem.output_pixels(),
          .channels = problem.filters,
          .input = result,
          .output = output,
          .output_gap = problem.output_gap};
}

double ResultStore::bytes() const {
  const auto& [input, weights, stored] = problem.types;
  const int64_t kept = problem.filters - problem.store.dropped;
  return double(problem.output_pixels()) *
         (problem.filters * size_of(weights) + kept * size_of(stored));
}

}  // namespace onnxfuse

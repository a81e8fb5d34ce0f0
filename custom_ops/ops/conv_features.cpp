#include <algorithm>

#include "ops/conv_features.hpp"

namespace onnxfuse {
namespace {

// The tuned kernels count pixels, taps and positions in 32 bits, and addresses in 64.
bool is_huge(const ConvProblem& p) {
  constexpr int64_t kLimit = int64_t{1} << 30;  // leaves room for rounding up to whole tiles
  for (const Axis& axis : p.axes)
    if (double(axis.output) * axis.stride + double(axis.kernel) * axis.dilation + axis.pad > kLimit)
      return true;
  return std::max({p.input_pixels(), p.output_pixels(), p.input_pitch(), p.residual_pitch(),
                   p.output_pitch(), p.filters * p.taps() * p.group_channels(),
                   p.output_pixels() * p.filters / 64}) >= kLimit;
}

}  // namespace

Feature in_full(DataType type) {
  switch (type) {
    case DataType::kFloat32:
      return Feature::kFloat32;
    case DataType::kFloat16:
      return Feature::kFloat16;
    case DataType::kBFloat16:
      return Feature::kBFloat16;
    case DataType::kUInt8:  // of a pool
    case DataType::kInt8:
    case DataType::kInt32:
      return Feature::kInt8;
  }
  __builtin_unreachable();
}

Feature on_tensor_cores(DataType type) {
  return type == DataType::kFloat32 ? Feature::kTf32 : in_full(type);
}

// Each record is unpacked whole, so that a member added to any of them stops the build here.
Features features_of(const ConvProblem& problem) {
  using enum Feature;
  const auto& [types, channels_first, transposed, allow_tf32, constant_weights, aligned, batch,
               channels, filters, groups, axes, prologue, biased, epilogue, broadcast, input_gap,
               residual_gap, output_gap, pad_mode, store, norm, quantization] = problem;

  const auto& [input_type, weight_type, output_type] = types;
  Features used = allow_tf32 ? on_tensor_cores(weight_type) : in_full(weight_type);
  const auto note_end = [&](DataType type, Feature wide, Feature bytes) {
    if (type != types.weights && !types.is_quantized())
      used.add(type == DataType::kUInt8 ? bytes : wide);
  };
  note_end(input_type, kFloatInput, kByteInput), note_end(output_type, kFloatOutput, kByteOutput);
  used.add(kRawSums, output_type == DataType::kInt32 || quantization.summed);

  const auto& [input_affine, input_gate, input_activation, input_norm] = prologue;
  used.add(kChannelsFirst, channels_first);
  used.add(kInputRange, input_gap != 0);
  used.add(kInputAffine, input_affine);
  used.add(kInputActivation, input_activation.kind != ActivationKind::kIdentity);
  used.add(kInputGate, input_gate);
  used.add(kInputNorm, input_norm);
  used.add(kInputSnake, input_activation.is_snake());

  used.add(kTransposed, transposed);
  used.add(kGroups, groups > 1);
  used.add(kDepth, axes[0] != Axis{});
  const bool pads_with_input = problem.pads_with_input();
  used.add(pad_mode == PadMode::kEdge ? kEdgePadding : kReflectPadding, pads_with_input);
  for (const auto& [input, output, kernel, stride, dilation, pad] : axes) {
    const double last =
        (transposed ? input - 1.0 : output - 1.0) * stride + (kernel - 1.0) * dilation;
    used.add(kWindow, kernel > 1);
    used.add(kStride, stride > 1);
    used.add(kDilation, dilation > 1);
    if (transposed || !pads_with_input)
      used.add(kZeroPadding, pad > 0 || (transposed ? last + 1 != output : last >= input));
  }

  const auto& [first, second, residual, affine] = epilogue;
  const bool joins = residual != Residual::kNone;
  used.add(kBias, biased);
  used.add(kActivation, first.kind != ActivationKind::kIdentity);
  used.add(kResidual, joins);
  used.add(kBroadcast, joins && broadcast);
  used.add(kResidualRange, joins && residual_gap);
  used.add(kActivation2, second.kind != ActivationKind::kIdentity);
  used.add(kUncommonEpilogue, !epilogue.is_common());
  used.add(kSnake, epilogue.has_snake());

  const auto& [dropped, shuffle, channels_first_output] = store;
  used.add(kOutputRange, output_gap != 0);
  used.add(kDroppedFilters, dropped != 0);
  used.add(kShuffle, store.phases() > 1);
  used.add(kChannelsFirstOutput, channels_first_output);

  used.add(kVariableWeights, !constant_weights);
  used.add(kUnaligned, !aligned);
  used.add(kHuge, is_huge(problem));
  return used;
}

}  // namespace onnxfuse

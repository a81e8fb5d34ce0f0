// What a convolution asks of a kernel. A kernel is offered only problems whose every feature it has
// declared, so a new feature reaches no kernel until one takes it up.
#pragma once

#include <iterator>
#include <string_view>

#include "core/flags.hpp"
#include "ops/conv.hpp"

namespace onnxfuse {

enum class Feature {
  kFloat16,  // the weights' type: exactly one of these five
  kBFloat16,
  kTf32,
  kFloat32,     // with every bit of the products
  kInt8,        // with all of Quantization, but for
  kRawSums,     // an output or a residual of int32
  kFloatInput,  // float32, beside narrower weights
  kFloatOutput,
  kByteInput,  // uint8, beside float16 weights
  kByteOutput,
  kChannelsFirst,
  kInputRange,
  kInputAffine,
  kInputActivation,
  kInputGate,
  kInputNorm,
  kInputSnake,  // besides kInputActivation
  kTransposed,
  kGroups,
  kDepth,   // a third spatial axis
  kWindow,  // more than one tap
  kStride,
  kDilation,
  kZeroPadding,
  kReflectPadding,
  kEdgePadding,
  kBias,
  kActivation,
  kResidual,
  kBroadcast,  // of the residual
  kResidualRange,
  kActivation2,
  kUncommonEpilogue,  // see Epilogue::is_common
  kSnake,             // in the epilogue, which makes that an uncommon one
  kOutputRange,
  kDroppedFilters,
  kShuffle,
  kChannelsFirstOutput,
  kVariableWeights,
  kUnaligned,
  kHuge,  // a count of pixels, taps or positions does not fit in 32 bits
};
using Features = Flags<Feature>;

// Indexed by Feature.
inline constexpr std::string_view kFeatureNames[] = {"f16",
                                                     "bf16",
                                                     "tf32",
                                                     "f32",
                                                     "i8",
                                                     "raw_sums",
                                                     "float_input",
                                                     "float_output",
                                                     "byte_input",
                                                     "byte_output",
                                                     "channels_first",
                                                     "input_range",
                                                     "input_affine",
                                                     "input_activation",
                                                     "input_gate",
                                                     "input_norm",
                                                     "input_snake",
                                                     "transposed",
                                                     "groups",
                                                     "depth",
                                                     "window",
                                                     "stride",
                                                     "dilation",
                                                     "zero_padding",
                                                     "reflect_padding",
                                                     "edge_padding",
                                                     "bias",
                                                     "activation",
                                                     "residual",
                                                     "broadcast",
                                                     "residual_range",
                                                     "activation2",
                                                     "uncommon_epilogue",
                                                     "snake",
                                                     "output_range",
                                                     "dropped_filters",
                                                     "shuffle",
                                                     "channels_first_output",
                                                     "variable_weights",
                                                     "unaligned",
                                                     "huge"};
static_assert(std::size(kFeatureNames) == int(Feature::kHuge) + 1);

Features features_of(const ConvProblem& problem);

// The feature of weights of this type, as tensor cores multiply them, and with every bit.
Feature on_tensor_cores(DataType type);
Feature in_full(DataType type);

// Sets that many kernels declare.
inline constexpr Features kEveryType = {Feature::kFloat16, Feature::kBFloat16, Feature::kTf32,
                                        Feature::kFloat32};
inline constexpr Features kPlanarWindow = {Feature::kWindow, Feature::kStride, Feature::kDilation,
                                           Feature::kZeroPadding};
inline constexpr Features kUserInput = {Feature::kFloatInput, Feature::kChannelsFirst};
inline constexpr Features kEveryPadding = {Feature::kZeroPadding, Feature::kReflectPadding,
                                           Feature::kEdgePadding};
inline constexpr Features kEveryStore = {Feature::kFloatOutput, Feature::kDroppedFilters,
                                         Feature::kShuffle, Feature::kChannelsFirstOutput};
inline constexpr Features kByteEnds = {Feature::kByteInput, Feature::kByteOutput};
inline constexpr Features kPrologue = {Feature::kInputAffine, Feature::kInputActivation,
                                       Feature::kInputGate};

}  // namespace onnxfuse

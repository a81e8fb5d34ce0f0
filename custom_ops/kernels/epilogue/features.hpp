// What a kernel may declare by using one of the shared epilogues.
#pragma once

#include "ops/conv_features.hpp"

namespace onnxfuse {

// common.cuh, without a residual.
inline constexpr Features kCommonEpilogue = {Feature::kBias, Feature::kActivation,
                                             Feature::kActivation2, Feature::kOutputRange};
// general.cuh.
inline constexpr Features kGeneralEpilogue =
    kCommonEpilogue | Features{Feature::kResidual, Feature::kBroadcast, Feature::kResidualRange,
                               Feature::kUncommonEpilogue};
// quantized.cuh, and the same with any window.
inline constexpr Features kQuantizedEpilogue =
    kCommonEpilogue | Features{Feature::kInt8, Feature::kVariableWeights, Feature::kInputRange,
                               Feature::kResidual, Feature::kResidualRange};
inline constexpr Features kQuantizedLayer =
    kQuantizedEpilogue | kPlanarWindow | Features{Feature::kDepth, Feature::kGroups};

}  // namespace onnxfuse

// A squeeze-excite gate in one launch, without clusters.
//
// Each block computes the whole hidden layer of its samples, and a slice of their gate. A weight is
// used once in a block, so it goes from global memory straight to a product's registers.
#pragma once

#include "core/data_type.hpp"
#include "kernels/depthwise/gate.hpp"

namespace onnxfuse::sm80_excite {

using namespace excitation;

inline constexpr int kThreads = 512, kWarps = kThreads / 32;
// Of a layer, for the whole block: each warp takes sixteen.
inline constexpr int kMostRows = 16 * kWarps;
// The elements of a row that a warp loads at once.
inline constexpr int kUnit = 32;

// Shared memory starts with the means.
struct Params : Gate {
  Divisor slices;     // the blocks of the same samples
  Divisor row_warps;  // those that have one part of the hidden layer between them
  int parts, part_channels;

  int blocks() const { return ceil_div(batch, samples) * slices.value(); }
};

using Function = void (*)(Params);
// `run` is Gate::run(). The type has 16 bits.
Function function_for(DataType type, int run);

}  // namespace onnxfuse::sm80_excite

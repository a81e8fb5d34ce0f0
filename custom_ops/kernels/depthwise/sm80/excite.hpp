// A squeeze-excite gate without clusters.
//
// Where the first layer's weights are few, one launch serves: each block computes the whole hidden
// layer of its samples, and a slice of the gate. Otherwise a first launch leaves each slice's part
// of the hidden layer's sums in the workspace, and a second finishes them.
#pragma once

#include "core/data_type.hpp"
#include "kernels/depthwise/gate.hpp"

namespace onnxfuse::sm80_excite {

using namespace excitation;

inline constexpr int kMostParts = 16;

struct Params : Gate {
  float* shared_parts;  // between two launches, by [group of samples, part, sample, row]
  Divisor slices;       // the blocks of one group of samples
  int parts, part_channels;
  int squeezes, excites;  // what this launch does

  int groups() const { return ceil_div(batch, samples); }
};

using Function = void (*)(Params);
// The type has 16 bits.
Function function_for(DataType type);

}  // namespace onnxfuse::sm80_excite

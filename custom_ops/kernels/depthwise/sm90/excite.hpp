// A squeeze-excite gate in one launch, from the sums that the depthwise kernel leaves behind.
//
// A cluster takes up to eight samples, and each of its blocks a slice of the channels. A block
// loads its slice of both layers' weights while the kernel ahead is still running. Its part of the
// hidden layer's sums is then all that it has to share with the other blocks.
#pragma once

#include "core/data_type.hpp"
#include "kernels/depthwise/gate.hpp"

namespace onnxfuse::sm90_excite {

using namespace excitation;

inline constexpr int kThreads = 512, kWarps = kThreads / 32, kMaxCluster = kMostParts;
// The columns of a matrix that a warp multiplies at once. `slice` and `depth` are multiples of it.
inline constexpr int kStep = 32;
// The tiles that a thread loads at once.
inline constexpr int kTilesAtOnce = 8;

struct Params : Gate {
  int cluster_shift;
  int pair_shift;                     // of the pairs of samples
  Divisor means;                      // the threads that have one phase of the tiles between them
  int phases;                         // a thread takes tiles that are this far apart
  Divisor row_warps;                  // those that have one part of the hidden layer between them
  int parts, part_channels;           // of one block
  Divisor squeeze_runs, excite_runs;  // in a row of each matrix
  int excite_offset, means_offset, phases_offset, counter_offset;
};

using Function = void (*)(Params);
// `run` elements of the second layer's weights move at once: 1, 2 or 8. The type has 16 bits.
Function function_for(DataType type, int run);

}  // namespace onnxfuse::sm90_excite

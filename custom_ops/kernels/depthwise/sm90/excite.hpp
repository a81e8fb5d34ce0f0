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
// The tiles that a thread loads at once. A pixel has half the bytes of a tile's sums.
constexpr int tiles_at_once(bool reads_pixels) { return reads_pixels ? 16 : 8; }

struct Params : Gate {
  int reads_pixels, cluster_shift;
  int pair_shift;                     // of the pairs of samples
  Divisor means;                      // the threads that have one phase of the tiles between them
  int phases;                         // a thread takes tiles that are this far apart
  Divisor row_warps;                  // those that have one part of the hidden layer between them
  int parts, part_channels;           // of one block
  Divisor squeeze_runs, excite_runs;  // in a row of each matrix
  int excite_offset, means_offset, phases_offset, counter_offset;
};

using Function = void (*)(Params);
// `run` elements of the second layer's weights move at once: 1, 2 or 8. The type has 16 bits, and
// is float16 with `reads_pixels`.
Function function_for(DataType type, int run, bool reads_pixels);

}  // namespace onnxfuse::sm90_excite

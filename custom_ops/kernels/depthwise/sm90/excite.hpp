// A squeeze-excite gate in one launch, from the sums that the depthwise kernel leaves behind.
//
// A cluster takes up to eight samples, and each of its blocks a slice of the channels. A block
// loads its slice of both layers' weights while the kernel ahead is still running. Its part of the
// hidden layer's sums is then all that it has to share with the other blocks.
#pragma once

#include "core/activation.hpp"
#include "core/data_type.hpp"
#include "kernels/device/divisor.hpp"

namespace onnxfuse::sm90_excite {

inline constexpr int kThreads = 256, kWarps = kThreads / 32, kSamples = 8, kMaxCluster = 8;
inline constexpr int kSkew =
    8;  // elements added to each row in shared memory, against bank conflicts

struct DenseLayer {
  const void* weights;  // [outputs, inputs]
  const float* bias;
};

struct Params {
  const float* sums;  // by [sample, tile, channel]
  DenseLayer squeeze, excite;
  void* gate;
  Activation first, second;
  float inverse_area;
  int constant_weights, batch, channels, hidden, tiles;
  int slice, depth;             // a block's channels, and the hidden size: both multiples of 16
  int cluster_shift, samples;   // of one cluster
  int lane_shift;               // the lanes that share the tiles of four channels
  Divisor quads, hidden_pairs;  // in a slice, and in `depth`
  Divisor squeeze_runs, excite_runs;  // in a row of each matrix
  int excite_offset, means_offset, hidden_offset, parts_offset, bias_offset, shared_bytes;
};

using Function = void (*)(Params);
// `run` elements of the second layer's weights move at once: 1, 2 or 8. The type has 16 bits.
Function function_for(DataType type, int run);

}  // namespace onnxfuse::sm90_excite

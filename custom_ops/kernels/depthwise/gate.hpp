// A squeeze-excite gate from the sums that a depthwise kernel leaves behind, in every family.
#pragma once

#include <optional>

#include "core/activation.hpp"
#include "kernels/device/divisor.hpp"

namespace onnxfuse {
struct Block;
}

namespace onnxfuse::excitation {

inline constexpr int kThreads = 256, kWarps = kThreads / 32, kSamples = 8;
// Elements added to each row in shared memory, against bank conflicts.
inline constexpr int kSkew = 8;

struct DenseLayer {
  const void* weights;  // [outputs, inputs]
  const float* bias;
};

struct Gate {
  const float* sums;  // by [sample, tile, channel]
  DenseLayer squeeze, excite;
  void* gate;
  Activation first, second;
  float inverse_area;
  int constant_weights, batch, channels, hidden, tiles;
  // A block's channels in the first layer and in the second, and the hidden size: multiples of 16.
  int slice, outputs, depth;
  int samples;                        // of one block
  int lane_shift;                     // the lanes that share the tiles of four channels
  Divisor quads, hidden_pairs;        // in a slice, and in `depth`
  Divisor squeeze_runs, excite_runs;  // in a row of each matrix
  int excite_offset, means_offset, hidden_offset, parts_offset, bias_offset, shared_bytes;

  // The elements of the second layer's weights that move at once.
  ONNXFUSE_PORTABLE int run() const { return hidden % 8 == 0 ? 8 : hidden % 2 == 0 ? 2 : 1; }
};

// The sizes of the gate that ends the block, with `tiles` sums to a sample, if a kernel may take
// it.
std::optional<Gate> gate_of(const Block& block, int tiles);
// Follows from `slice`, `outputs` and `samples`. A block holds `parts` parts of the hidden layer's
// sums. With `overlaid` it runs only one of the layers, and their weights share their place.
void lay_out(Gate& p, int parts, bool overlaid);
void bind(Gate& p, const Block& block, const void* sums);

}  // namespace onnxfuse::excitation

// A squeeze-excite gate from the sums that a depthwise kernel leaves behind, in every family.
#pragma once

#include <optional>

#include "core/activation.hpp"
#include "kernels/device/divisor.hpp"

namespace onnxfuse {
struct Block;
}

namespace onnxfuse::excitation {

// The most samples of one block, and the most parts in which it gets a hidden sum.
inline constexpr int kSamples = 8, kMostParts = 8;
// Elements added to each row in shared memory, against bank conflicts.
inline constexpr int kSkew = 8;

inline constexpr ActivationKind kUsualHidden[] = {ActivationKind::kSilu, ActivationKind::kRelu},
                                kUsualGates[] = {ActivationKind::kSigmoid,
                                                 ActivationKind::kHardSigmoid};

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
  int samples;                  // of one block
  int lane_shift;               // the lanes that share the tiles of four channels
  Divisor quads, hidden_pairs;  // in a slice, and in `depth`
  int hidden_offset, parts_offset, bias_offset, shared_bytes;

  size_t sum_bytes() const { return sizeof(float) * batch * tiles * channels; }
  // The elements of the second layer's weights that move at once.
  ONNXFUSE_PORTABLE int run() const { return hidden % 8 == 0 ? 8 : hidden % 2 == 0 ? 2 : 1; }
};

// The gate that ends the block, with `tiles` sums to a sample, if a kernel may take it.
std::optional<Gate> gate_of(const Block& block, int tiles);
// Shares out the sums among a block's threads, given `slice` and `samples`.
void share_out(Gate& p, int threads);
void bind(Gate& p, const Block& block, const void* sums);

}  // namespace onnxfuse::excitation

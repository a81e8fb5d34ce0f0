// Everything after the sum, as a kernel's parameter. common.cuh and general.cuh apply it.
#pragma once

#include "core/epilogue.hpp"
#include "kernels/device/divisor.hpp"
#include "kernels/epilogue/repertoire.hpp"

namespace onnxfuse {

struct ConvBuffers;
struct ConvProblem;

// The neighbouring filters that a thread holds of a tile: 16 bytes, or all that it has.
constexpr int run_length(int element_bytes, int columns) {
  return 16 / element_bytes < columns / 4 ? 16 / element_bytes : columns / 4;
}

// y = last(activation(sum) + z), where the epilogue is_common().
struct CommonEpilogue {
  int applies = false, adds = false;
  ActivationKind kind;
  float alpha;
  Clamp early, last;

  CommonEpilogue() = default;
  explicit CommonEpilogue(const Epilogue& epilogue);

  Repertoire needs() const;
  bool only_clamps() const { return applies && !adds && kind == ActivationKind::kIdentity; }
  // Whether with_activation() serves. It leaves out Gelu, since each case copies the caller's loop.
  bool applies_to_pairs() const { return applies && kind != ActivationKind::kGelu; }
};

// Stores the result depth-to-space. Filter ((i * height + j) * width + k) * channels + c of a pixel
// is channel c of the pixel (i, j, k) in its block.
struct Shuffle {
  int applies = false;
  Divisor channels, width, height;
  int filter_strides[3] = {}, pixel_strides[3] = {};  // in elements, depth first
  int64_t sample_stride = 0;

  Shuffle() = default;
  explicit Shuffle(const ConvProblem& problem);

  // Whether the problem has no shuffle, or one that keeps runs of 16 bytes whole and these strides
  // within their type.
  static bool suits(const ConvProblem& problem);
};

// Kernels start their sums from the bias.
struct OutputStage {
  CommonEpilogue common;
  void* output;
  const void* residual;
  const float *bias, *scale, *shift, *slopes[2], *frequencies[2];
  Activation activations[2];
  Residual join;
  int begin_step, end_step;  // step 0 is the first activation; step 1 the residual and the second
  int filters, broadcast, residual_pitch, output_pitch;
  Divisor extents[3];           // of the output
  int64_t residual_strides[4];  // sample, depth, height, width
  Shuffle shuffle;

  OutputStage() = default;
  OutputStage(const ConvProblem& problem, const ConvBuffers& buffers);

  Repertoire needs() const { return common.needs() | (broadcast ? knows::kRare : 0); }
};

}  // namespace onnxfuse

// Everything after the sum, as a kernel's parameter. common.cuh and general.cuh apply it.
#pragma once

#include "core/epilogue.hpp"
#include "kernels/device/divisor.hpp"

namespace onnxfuse {

struct ConvBuffers;
struct ConvProblem;

// y = last(activation(sum) + z), where the epilogue is_common().
struct CommonEpilogue {
  int applies = false, adds = false;
  ActivationKind kind;
  float alpha;
  Clamp early, last;

  CommonEpilogue() = default;
  explicit CommonEpilogue(const Epilogue& epilogue);

  bool only_clamps() const { return applies && !adds && kind == ActivationKind::kIdentity; }
  // Whether with_activation() serves. It leaves out Gelu, since each case copies the caller's loop.
  bool applies_to_pairs() const { return applies && kind != ActivationKind::kGelu; }
};

// Kernels start their sums from the bias.
struct OutputStage {
  CommonEpilogue common;
  void* output;
  const void* residual;
  const float *bias, *scale, *shift, *slopes[2];
  Activation activations[2];
  Residual join;
  int begin_step, end_step;  // step 0 is the first activation; step 1 the residual and the second
  int filters, broadcast, residual_pitch, output_pitch;
  Divisor extents[3];           // of the output
  int64_t residual_strides[4];  // sample, depth, height, width

  OutputStage() = default;
  OutputStage(const ConvProblem& problem, const ConvBuffers& buffers);
};

}  // namespace onnxfuse

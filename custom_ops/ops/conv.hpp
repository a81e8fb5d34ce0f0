// One convolution, described without reference to ONNX Runtime or to any kernel.
#pragma once

#include <cstdint>

#include "core/data_type.hpp"
#include "core/epilogue.hpp"

namespace onnxfuse {

// One spatial axis. The trailing pad is implied by `output`.
struct Axis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad = 0;
  bool operator==(const Axis&) const = default;
};

// x' = activation(x * scale + shift) * gate, before padding.
struct Prologue {
  bool affine = false;  // a scale, a shift or both
  bool gate = false;
  Activation activation;
  bool operator==(const Prologue&) const = default;
  ONNXFUSE_PORTABLE bool any() const {
    return affine || gate || activation.kind != ActivationKind::kIdentity;
  }
};

// Products are added up in SumOf the weights' type.
struct ConvTypes {
  DataType input = DataType::kFloat32;
  DataType weights = DataType::kFloat32;  // also the gate's, and the input's after the prologue
  DataType output = DataType::kFloat32;   // also the residual's
  bool operator==(const ConvTypes&) const = default;
};

// A new member does not compile until features_of() says what it asks of a kernel.
struct ConvProblem {
  ConvTypes types;
  bool channels_first_input = false;
  bool transposed = false;
  bool allow_tf32 = true;
  // The weights and all per-channel vectors are initializers, so a kernel may read them before the
  // kernel ahead of it has finished.
  bool constant_weights = false;
  bool aligned = true;  // every buffer and every gap is a multiple of 16 bytes
  int64_t batch = 1, channels = 1, filters = 1, groups = 1;
  Axis axes[3];  // depth, height, width; a 1-D or 2-D convolution leaves the leading ones alone
  Prologue prologue;
  bool biased = true;  // it may have a bias
  Epilogue epilogue;
  int residual_broadcast = 0;  // the axes on which the residual has size 1 and the output has not
  // Where an operand is a range of a wider tensor's channels: how many the range leaves out.
  int64_t input_gap = 0, residual_gap = 0, output_gap = 0;

  bool operator==(const ConvProblem&) const = default;
  // Elements from one pixel to the next.
  ONNXFUSE_PORTABLE int64_t input_pitch() const { return channels + input_gap; }
  ONNXFUSE_PORTABLE int64_t residual_pitch() const { return filters + residual_gap; }
  ONNXFUSE_PORTABLE int64_t output_pitch() const { return filters + output_gap; }
  ONNXFUSE_PORTABLE int64_t taps() const {
    return axes[0].kernel * axes[1].kernel * axes[2].kernel;
  }
  ONNXFUSE_PORTABLE int64_t input_area() const {
    return axes[0].input * axes[1].input * axes[2].input;
  }
  ONNXFUSE_PORTABLE int64_t output_area() const {
    return axes[0].output * axes[1].output * axes[2].output;
  }
  ONNXFUSE_PORTABLE int64_t input_pixels() const { return batch * input_area(); }
  ONNXFUSE_PORTABLE int64_t output_pixels() const { return batch * output_area(); }
  ONNXFUSE_PORTABLE int64_t group_channels() const { return channels / groups; }
  ONNXFUSE_PORTABLE int64_t group_filters() const { return filters / groups; }

  // Each output pixel reads the input pixel at its own position, and no other.
  bool is_pointwise() const {
    for (const Axis& axis : axes)
      if (axis.kernel != 1 || axis.stride != 1 || axis.pad != 0 || axis.input != axis.output)
        return false;
    return true;
  }
  // A transposed convolution whose windows tile the output: a 1x1 convolution for each tap.
  bool scatters() const {
    for (const Axis& axis : axes)
      if (axis.kernel != axis.stride || axis.dilation != 1 || axis.pad != 0 ||
          axis.output != axis.input * axis.kernel)
        return false;
    return transposed;
  }
};

}  // namespace onnxfuse

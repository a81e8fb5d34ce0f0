// One convolution, described without reference to ONNX Runtime or to any kernel.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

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

// Bits of ConvProblem::residual_broadcast.
enum BroadcastAxis {
  kBatchAxis = 1,
  kDepthAxis = 2,
  kHeightAxis = 4,
  kWidthAxis = 8,
  kChannelAxis = 16
};

struct ConvProblem {
  DataType type = DataType::kFloat32;        // of the weights, the residual and the output
  DataType input_type = DataType::kFloat32;  // `type` or float32
  bool channels_first_input = false;
  bool transposed = false;
  bool allow_tf32 = true;
  // The weights and all per-channel vectors are initializers, so a kernel may read them before the
  // kernel ahead of it has finished.
  bool constant_weights = false;
  bool aligned = true;  // every buffer starts on a 16-byte boundary
  int64_t batch = 1, channels = 1, filters = 1, groups = 1;
  Axis axes[3];  // depth, height, width; a 1-D or 2-D convolution leaves the leading ones alone
  Prologue prologue;
  Epilogue epilogue;
  int residual_broadcast = 0;  // the axes on which the residual has size 1 and the output has not

  bool operator==(const ConvProblem&) const = default;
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

  // The input can be read as it lies: channels-last, of the weights' type, with no prologue.
  bool has_plain_input() const {
    return !channels_first_input && input_type == type && !prologue.any();
  }
  // Each output pixel reads the input pixel at its own position, and no other.
  bool is_pointwise() const {
    for (const Axis& axis : axes)
      if (axis.kernel != 1 || axis.stride != 1 || axis.pad != 0 || axis.input != axis.output)
        return false;
    return true;
  }
  // The tuned kernels count pixels, taps and positions in 32 bits, and addresses in 64.
  bool has_32_bit_indices() const;
};

struct ConvBuffers {
  const void *input = nullptr, *weights = nullptr;
  const float *input_scale = nullptr, *input_shift = nullptr;
  const void* input_gate = nullptr;
  EpilogueBuffers epilogue;
  void* output = nullptr;
  void* workspace = nullptr;
};

// The problem as one line of space-separated fields: the key of a tuning record.
std::string to_text(const ConvProblem& problem);

// The inverse of to_text. Throws InvalidArgument.
ConvProblem problem_from_text(std::string_view text);

}  // namespace onnxfuse

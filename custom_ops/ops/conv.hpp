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

// The input is itself a 1x1 convolution, with bias and activation, of a tensor of `channels`.
struct Expansion {
  int64_t channels = 0;
  Activation activation;
  bool operator==(const Expansion&) const = default;
};

// The added residual is a strided 1x1 convolution, without bias, of a tensor of `channels`.
struct Shortcut {
  int64_t channels = 0;
  Axis axes[3];
  bool operator==(const Shortcut&) const = default;
};

// A second output: the first one's spatial mean through two dense layers (squeeze-excite).
struct Excitation {
  int64_t hidden = 0;
  Activation first, second;
  bool operator==(const Excitation&) const = default;
};

// The further layers that make a problem a block. See plan/blocks.hpp.
enum Stage { kExpansion = 1, kShortcut = 2, kMaxPool = 4, kExcitation = 8 };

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
  bool aligned = true;  // every buffer and every gap is a multiple of 16 bytes
  int64_t batch = 1, channels = 1, filters = 1, groups = 1;
  Axis axes[3];  // depth, height, width; a 1-D or 2-D convolution leaves the leading ones alone
  Prologue prologue;
  Epilogue epilogue;
  int residual_broadcast = 0;  // the axes on which the residual has size 1 and the output has not
  // Where an operand is a range of a wider tensor's channels: how many the range leaves out.
  int64_t input_gap = 0, residual_gap = 0, output_gap = 0;

  Expansion expansion;
  Shortcut shortcut;
  Axis pool[3];  // a max pool of the result, of which only the pooled values are stored
  Excitation excitation;

  bool operator==(const ConvProblem&) const = default;
  int stages() const {
    const bool pooled = pool[0] != Axis{} || pool[1] != Axis{} || pool[2] != Axis{};
    return (expansion.channels ? kExpansion : 0) | (shortcut.channels ? kShortcut : 0) |
           (pooled ? kMaxPool : 0) | (excitation.hidden ? kExcitation : 0);
  }
  // Elements from one pixel to the next.
  ONNXFUSE_PORTABLE int64_t input_pitch() const {
    return (expansion.channels ? expansion.channels : channels) + input_gap;
  }
  ONNXFUSE_PORTABLE int64_t residual_pitch() const { return filters + residual_gap; }
  ONNXFUSE_PORTABLE int64_t output_pitch() const { return filters + output_gap; }
  int64_t stored_pixels() const {
    return stages() & kMaxPool ? batch * pool[0].output * pool[1].output * pool[2].output
                               : output_pixels();
  }
  int64_t shortcut_pixels() const {
    return batch * shortcut.axes[0].input * shortcut.axes[1].input * shortcut.axes[2].input;
  }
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

  // The input can be read as it lies: dense, channels-last, of the weights' type, no prologue.
  bool has_plain_input() const {
    return !channels_first_input && input_type == type && !prologue.any() && input_gap == 0;
  }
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
  // The tuned kernels count pixels, taps and positions in 32 bits, and addresses in 64.
  bool has_32_bit_indices() const;

  double flops() const;
  // With each operand and result moved once.
  double bytes() const;
};

struct DenseLayer {
  const void* weights = nullptr;  // [outputs, inputs]
  const float* bias = nullptr;
};

struct ConvBuffers {
  const void *input = nullptr, *weights = nullptr;
  const float *input_scale = nullptr, *input_shift = nullptr;
  const void* input_gate = nullptr;
  EpilogueBuffers epilogue;
  void* output = nullptr;
  void* workspace = nullptr;
  DenseLayer expand, squeeze, excite;
  const void *shortcut_input = nullptr, *shortcut_weights = nullptr;
  void* gate_output = nullptr;
};

// The problem as one line of space-separated fields: the key of a tuning record.
std::string to_text(const ConvProblem& problem);

// The inverse of to_text. Throws InvalidArgument.
ConvProblem problem_from_text(std::string_view text);

}  // namespace onnxfuse

// One convolution, described without reference to ONNX Runtime or to any kernel.
#pragma once

#include <cstdint>

#include "core/data_type.hpp"
#include "core/epilogue.hpp"
#include "core/grid.hpp"

namespace onnxfuse {

// One spatial axis. The trailing pad is implied by `output`.
struct Axis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, pad = 0;
  bool operator==(const Axis&) const = default;
};

// What a tap reads outside the input. A reflection goes less than the axis's length beyond it.
enum class PadMode : int { kZeros, kReflect, kEdge };

// The position on an axis of `size` that stands at `position`, or -1 for a zero.
template <class Int> ONNXFUSE_PORTABLE Int padded_position(PadMode mode, Int position, Int size) {
  if (position >= 0 && position < size) return position;
  if (mode == PadMode::kZeros) return -1;
  if (mode == PadMode::kEdge) return position < 0 ? 0 : size - 1;
  return position < 0 ? -position : 2 * (size - 1) - position;
}

// How many positions outside the input an axis's taps reach.
struct Margins {
  int64_t before = 0, after = 0;
};

// x' = activation(x * scale + shift) * gate, before padding.
struct Prologue {
  bool affine = false;  // a scale, a shift or both
  bool gate = false;
  Activation activation;
  bool norm = false;  // in place of `affine`: a scale and a shift for each sample too
  bool operator==(const Prologue&) const = default;
  ONNXFUSE_PORTABLE bool any() const {
    return affine || norm || gate || activation.kind != ActivationKind::kIdentity;
  }
};

// Products are added up in SumOf the weights' type. int8 weights have an input and a residual of
// uint8, and an output of that, float16 or the raw int32 sums. Any other weights' ends are of their
// own type or float32, and those of float16 weights may be uint8.
struct ConvTypes {
  DataType input = DataType::kFloat32;
  DataType weights =
      DataType::kFloat32;  // also the gate's, the residual's and the prepared input's
  DataType output = DataType::kFloat32;
  bool operator==(const ConvTypes&) const = default;

  bool is_quantized() const { return weights == DataType::kInt8; }
  bool is_valid() const {
    using enum DataType;
    if (is_quantized())
      return input == kUInt8 && (output == kUInt8 || output == kFloat16 || output == kInt32);
    const auto fits = [&](DataType end) {
      return end == weights || end == kFloat32 || (end == kUInt8 && weights == kFloat16);
    };
    return weights != kUInt8 && weights != kInt32 && fits(input) && fits(output);
  }
};

// With int8 weights, y = second(after(first(before(sum * W_scale))) + z).
struct Quantization {
  Grid residual, output;  // the latter serves any output of bytes
  Clamp before, after;
  bool borders = false;  // it has a border_B; see bytes/borders.hpp
  bool summed = false;   // z is raw sums instead, and joins `sum`
  bool operator==(const Quantization&) const = default;
};

// What becomes of the result after its epilogue, in this order.
struct Store {
  int64_t dropped = 0;             // the last filters, which are left out
  int64_t shuffle[3] = {1, 1, 1};  // the rest are [shuffle..., channels], and spread over space
  bool channels_first = false;
  bool operator==(const Store&) const = default;
  ONNXFUSE_PORTABLE int64_t phases() const { return shuffle[0] * shuffle[1] * shuffle[2]; }
};

// What a step that makes a norm needs besides its sizes.
struct NormSettings {
  float epsilon = 1e-5f;
  bool shared_scale = false, shared_shift = false;  // one row serves all samples
  bool operator==(const NormSettings&) const = default;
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
  PadMode pad_mode = PadMode::kZeros;
  Store store;
  NormSettings norm;
  Quantization quantization;

  bool operator==(const ConvProblem&) const = default;
  // Elements from one pixel to the next.
  ONNXFUSE_PORTABLE int64_t input_pitch() const { return channels + input_gap; }
  ONNXFUSE_PORTABLE int64_t residual_pitch() const { return filters + residual_gap; }
  ONNXFUSE_PORTABLE int64_t output_pitch() const { return filters + output_gap; }
  // The same as `filters` and output_pitch(), unless the store drops or shuffles filters.
  ONNXFUSE_PORTABLE int64_t stored_channels() const {
    return (filters - store.dropped) / store.phases();
  }
  ONNXFUSE_PORTABLE int64_t stored_pitch() const { return stored_channels() + output_gap; }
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

  Margins margins(int index) const {
    const auto& [input, output, kernel, stride, dilation, pad] = axes[index];
    const int64_t reach = (kernel - 1) * dilation - pad;
    const int64_t first = transposed ? -reach / stride : -pad;
    const int64_t last = transposed ? (output - 1 + pad) / stride : (output - 1) * stride + reach;
    return {first < 0 ? -first : 0, last >= input ? last - input + 1 : 0};
  }
  // Some tap reads padding that is not zeros.
  bool pads_with_input() const {
    if (pad_mode == PadMode::kZeros) return false;
    for (int i = 0; i < 3; ++i)
      if (margins(i).before || margins(i).after) return true;
    return false;
  }
  // The output is the result as it is computed: channels-last, whole, and of the weights' type.
  bool stores_plainly() const {
    return store == Store{} && (types.output == types.weights || types.is_quantized());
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
};

}  // namespace onnxfuse

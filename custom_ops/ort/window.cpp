#include "ort/window.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "ops/shape.hpp"

namespace onnxfuse::ort {
namespace {

int64_t extent(const Axis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

// How far the window can move on the padded input.
int64_t travel(const Window::Placed& axis) {
  return axis.input + axis.pad + axis.trailing_pad - extent(axis);
}

}  // namespace

int64_t axis_value(const std::vector<int64_t>& values, const char* name, int index, int count,
                   int64_t fallback) {
  if (values.empty()) return fallback;
  require(std::ssize(values) == count, "attribute ", name, " has ", values.size(),
          " values, but the rank of X calls for ", count);
  return values[index];
}

Window::Window(const Node& node, const std::string& prefix)
    : strides_name_(prefix + "strides"),
      dilations_name_(prefix + "dilations"),
      pads_name_(prefix + "pads"),
      strides_(node.integers(strides_name_.c_str(), 1, kMaxWindowValue)),
      dilations_(node.integers(dilations_name_.c_str(), 1, kMaxWindowValue)),
      pads_(node.integers(pads_name_.c_str(), 0, kMaxWindowValue)),
      auto_pad_(AutoPad(
          node.choice((prefix + "auto_pad").c_str(), {"NOTSET", "SAME_UPPER", "SAME_LOWER"}))) {
  require(auto_pad_ == kNotSet || std::ranges::count(pads_, 0) == std::ssize(pads_), "attributes ",
          pads_name_, " and ", prefix, "auto_pad are both set");
}

Window::Placed Window::place(int index, int rank, int64_t input, int64_t kernel) const {
  require(input >= 1 && input <= kMaxAxisLength, "spatial axis ", index, " of X has size ", input,
          ", but must have from 1 to ", kMaxAxisLength);
  Placed axis;
  axis.input = input;
  axis.kernel = kernel;
  axis.stride = axis_value(strides_, strides_name_.c_str(), index, rank, 1);
  axis.dilation = axis_value(dilations_, dilations_name_.c_str(), index, rank, 1);
  axis.pad = axis_value(pads_, pads_name_.c_str(), index, 2 * rank, 0);
  axis.trailing_pad = axis_value(pads_, pads_name_.c_str(), rank + index, 2 * rank, 0);
  require(kernel >= 1 && kernel <= kMaxWindowValue && extent(axis) <= kMaxWindowValue,
          "the window on spatial axis ", index, " has ", kernel, " taps with dilation ",
          axis.dilation, ", but must span from 1 to ", kMaxWindowValue, " positions");
  return axis;
}

Window::Placed Window::slide(int index, int rank, int64_t input, int64_t kernel) const {
  Placed axis = place(index, rank, input, kernel);
  if (auto_pad_ != kNotSet) {
    axis.output = ceil_div(input, axis.stride);
    const int64_t pads =
        std::max<int64_t>((axis.output - 1) * axis.stride + extent(axis) - input, 0);
    axis.pad = (pads + (auto_pad_ == kSameLower)) / 2;
    axis.trailing_pad = pads - axis.pad;
    return axis;
  }
  axis.output = travel(axis) < 0 ? 0 : travel(axis) / axis.stride + 1;
  return axis;
}

Window::Placed Window::slide_pool(int index, int rank, int64_t input, int64_t kernel,
                                  bool ceil_mode) const {
  Placed axis = slide(index, rank, input, kernel);
  if (auto_pad_ != kNotSet) return axis;
  // The division rounds towards zero, as in ONNX's shape inference and ONNX Runtime's pools. So a
  // window that overhangs the padded input by less than a stride still gives one output.
  axis.output = travel(axis) / axis.stride + 1;
  if (ceil_mode && travel(axis) % axis.stride > 0) ++axis.output;
  // Rounding up never adds a window that starts in the trailing padding.
  if (ceil_mode && (axis.output - 1) * axis.stride >= input + axis.pad) --axis.output;
  return axis;
}

Window::Placed Window::spread(int index, int rank, int64_t input, int64_t kernel,
                              int64_t output_padding) const {
  Placed axis = place(index, rank, input, kernel);
  require(output_padding < std::max(axis.stride, axis.dilation), "output_padding is ",
          output_padding, " on spatial axis ", index, ", but must be below the stride (",
          axis.stride, ") or the dilation (", axis.dilation, ")");
  axis.output =
      (input - 1) * axis.stride + extent(axis) + output_padding - axis.pad - axis.trailing_pad;
  require(axis.output <= kMaxAxisLength, "spatial axis ", index, " of Y would have size ",
          axis.output, ", but the limit is ", kMaxAxisLength);
  return axis;
}

}  // namespace onnxfuse::ort

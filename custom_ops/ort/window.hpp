// The attributes that place a sliding window, shared by the convolutions and Pool.
#pragma once

#include <vector>

#include "ops/conv.hpp"
#include "ort/node.hpp"

namespace onnxfuse::ort {

class Window {
 public:
  // Reads the attributes whose names start with `prefix`.
  explicit Window(const Node& node, const std::string& prefix = "");

  struct Placed : Axis {
    int64_t trailing_pad = 0;
  };

  // Each places the window on spatial axis `index` of `rank`: for Conv, for a pool and for
  // ConvTranspose. The output size is below 1 when the window does not fit.
  Placed slide(int index, int rank, int64_t input, int64_t kernel) const;
  Placed slide_pool(int index, int rank, int64_t input, int64_t kernel, bool ceil_mode) const;
  Placed spread(int index, int rank, int64_t input, int64_t kernel, int64_t output_padding) const;

  bool pads_automatically() const { return auto_pad_ != kNotSet; }

 private:
  enum AutoPad { kNotSet, kSameUpper, kSameLower };
  Placed place(int index, int rank, int64_t input, int64_t kernel) const;

  std::string strides_name_, dilations_name_, pads_name_;
  std::vector<int64_t> strides_, dilations_, pads_;
  AutoPad auto_pad_;
};

// The value at `index` of an attribute that holds `count` values, or `fallback` if it holds none.
int64_t axis_value(const std::vector<int64_t>& values, const char* name, int index, int count,
                   int64_t fallback);

}  // namespace onnxfuse::ort

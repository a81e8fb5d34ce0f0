// The attributes and inputs with which a node makes a norm, or applies one.
#pragma once

#include <optional>

#include "ops/norm_statistics.hpp"
#include "ort/call.hpp"
#include "ort/node.hpp"

namespace onnxfuse::ort {

// An attribute that is finite and not negative, and 1e-5 when absent.
float read_epsilon(const Node& node, const char* name);

// The optional input_norm, for a tensor of this shape.
const float* norm_input(Call& call, const Shape& x);

class NormOutput {
 public:
  // A convolution's norm is optional, is its second output, and has `norm_` ahead of each name.
  enum Owner { kOwnOp, kConvolution };
  NormOutput(const Node& node, Owner owner);

  bool is_set() const { return group_channels_.has_value(); }
  // Checks the inputs against a tensor of shape `x`, and makes the output. Returns the step, if
  // there is anything to write. Its input is left for the caller.
  std::optional<NormStatistics> open(Call& call, const Shape& x, DataType type) const;

 private:
  Owner owner_;
  std::optional<int64_t> group_channels_;
  float epsilon_;
};

// Launches the step on the node's provider, with its workspace.
void launch_statistics(Call& call, NormStatistics norm);

}  // namespace onnxfuse::ort

// The attributes and inputs that the convolutions and Pointwise have in common.
#pragma once

#include <string>

#include "core/grid.hpp"
#include "ops/pointwise.hpp"
#include "ort/call.hpp"
#include "ort/node.hpp"

namespace onnxfuse::ort {

// The activation in attribute `name`, with its parameters from `name`_params.
Activation read_activation(const Node& node, const std::string& name);

// `residual` is Add or Mul here, whether or not the node has a Z.
Epilogue read_epilogue(const Node& node);

// Attributes of two floats: a scale and a zero point; the lowest and the highest value.
std::optional<Grid> read_grid(const Node& node, const char* name);
Clamp read_bounds(const Node& node, const char* name);

// One that has no vectors of its own.
Activation read_plain_activation(const Node& node, const std::string& name);
// Identity, Relu or Clip.
Activation read_clamp(const Node& node, const std::string& name);

// Throws unless an activation has exactly the vectors that it needs. The slope's input is named
// `prefix`slope`suffix`, and the other names go alike.
void require_vectors(const Activation& activation, bool has_slope, bool has_frequency,
                     const char* prefix, const char* suffix);

// An optional float32 input of shape [channels].
const float* channel_input(Call& call, std::string_view name, int64_t channels);

// The optional input_gate, which has one value for each sample and channel of `gated`.
Tensor gate_input(Call& call, Shape gated, DataType type);

// Checks the inputs from B to slope2, and the frequencies, against a tensor of shape `x`, and
// returns the step that applies them to it. Its input, multiplier and output are left for the
// caller.
Pointwise bind_epilogue(Call& call, const Epilogue& epilogue, const Shape& x, DataType type,
                        const Tensor& z);

}  // namespace onnxfuse::ort

#include "ort/epilogue.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/json.hpp"

namespace onnxfuse::ort {
namespace {

// A vector for `channels`, or for the `widened` count that Z broadcasts a single channel to.
ChannelValues channel_values(Call& call, std::string_view name, int64_t channels, int64_t widened) {
  const Tensor vector = call.optional_input(name);
  if (!vector) return {};
  vector.require_type(DataType::kFloat32);
  const Shape& shape = vector.shape;
  require(shape.rank() == 1 && (shape[0] == channels || shape[0] == widened), name, " has shape ",
          shape, ", but must be [", channels, "], one value per channel");
  // An empty tensor may have no address, and then nothing is read.
  static constexpr float kUnread = 0;
  return {shape[0] ? static_cast<const float*>(vector.data) : &kUnread, shape[0] == 1};
}

Shape broadcast(const Shape& x, const Shape& z) {
  require(z.rank() == x.rank(), "Z has shape ", z, ", but must have the rank of ", x);
  Shape both = x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x[axis] == 1) both[axis] = z[axis];
    require(z[axis] == both[axis] || z[axis] == 1, "Z has shape ", z,
            ", which does not broadcast with ", x);
  }
  return both;
}

}  // namespace

Activation read_activation(const Node& node, const std::string& name) {
  const std::string value = node.text(name.c_str()).value_or("Identity");
  const auto* info = std::ranges::find(kActivations, value, &ActivationInfo::name);
  require(info != std::end(kActivations), "attribute ", name, " is ", json_string(value),
          ", which is not an activation that this version knows");
  std::vector<float> parameters = node.floats((name + "_params").c_str());
  require(std::ssize(parameters) == info->parameters, "attribute ", name, "_params has ",
          parameters.size(), " floats, but ", value, " takes ", info->parameters);
  parameters.resize(2);
  return {ActivationKind(info - kActivations), parameters[0], parameters[1]};
}

std::optional<Grid> read_grid(const Node& node, const char* name) {
  const std::vector<float> values = node.floats(name);
  if (values.empty()) return {};
  const float zero = values.back();
  const Grid grid{values[0], zero >= 0 && zero <= 255 ? int(zero) : 0};
  require(values.size() == 2 && grid.is_valid() && grid.zero == zero, "attribute ", name,
          " must be a positive scale, and a whole zero point from 0 to 255");
  return grid;
}

Clamp read_bounds(const Node& node, const char* name) {
  const std::vector<float> values = node.floats(name);
  if (values.empty()) return {};
  require(values.size() == 2 && values[0] <= values[1], "attribute ", name,
          " must be a lower and an upper bound");
  return {values[0], values[1]};
}

Activation read_plain_activation(const Node& node, const std::string& name) {
  const Activation activation = read_activation(node, name);
  require(!activation.has_slope(), name, " cannot be ", kActivations[int(activation.kind)].name);
  return activation;
}

Activation read_clamp(const Node& node, const std::string& name) {
  const Activation activation = read_activation(node, name);
  require(activation.is_clamp(), name, " must be Identity, Relu or Clip");
  return activation;
}

void require_vectors(const Activation& activation, bool has_slope, bool has_frequency,
                     const char* prefix, const char* suffix) {
  const auto check = [&](bool agrees, const char* input, const char* kinds) {
    require(agrees, "input ", prefix, input, suffix, " must be given when, and only when, ", prefix,
            "activation", suffix, " is ", kinds);
  };
  check(has_slope == activation.has_slope(), "slope", *prefix ? "Snake" : "PRelu or Snake");
  check(has_frequency == activation.is_snake(), "frequency", "Snake");
}

Epilogue read_epilogue(const Node& node) {
  return {read_activation(node, "activation"), read_activation(node, "activation2"),
          node.choice("residual", {"Add", "Mul"}) ? Residual::kMul : Residual::kAdd};
}

const float* channel_input(Call& call, std::string_view name, int64_t channels) {
  return channel_values(call, name, channels, channels).values;
}

Tensor gate_input(Call& call, Shape gated, DataType type) {
  const Tensor gate = call.optional_input("input_gate");
  if (!gate) return gate;
  gate.require_type(type);
  for (int axis = 1; axis < gated.rank() - 1; ++axis) gated[axis] = 1;
  require(gate.shape == gated, "input_gate has shape ", gate.shape, ", but must be ", gated);
  return gate;
}

Pointwise bind_epilogue(Call& call, const Epilogue& epilogue, const Shape& x, DataType type,
                        const Tensor& z) {
  Pointwise step{.type = type, .input_shape = x, .residual_shape = x, .output_shape = x};
  step.epilogue = epilogue;
  if (z) {
    z.require_type(type);
    step.residual = z.data;
    step.residual_shape = z.shape;
    step.output_shape = broadcast(x, z.shape);
  } else {
    step.epilogue.residual = Residual::kNone;
  }
  const int64_t channels = x.channels(), widened = step.output_shape.channels();
  step.bias = channel_values(call, "B", channels, channels);
  step.slope = channel_values(call, "slope", channels, channels);
  step.slope2 = channel_values(call, "slope2", channels, widened);
  step.scale = channel_values(call, "scale", channels, widened);
  step.shift = channel_values(call, "shift", channels, widened);
  step.epilogue.affine = step.scale.values || step.shift.values;
  step.frequency = channel_values(call, "frequency", channels, channels);
  step.frequency2 = channel_values(call, "frequency2", channels, widened);
  require_vectors(epilogue.first, step.slope.values, step.frequency.values, "", "");
  require_vectors(epilogue.second, step.slope2.values, step.frequency2.values, "", "2");
  return step;
}

}  // namespace onnxfuse::ort

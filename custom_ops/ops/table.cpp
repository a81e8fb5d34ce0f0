#include "ops/table.hpp"

namespace onnxfuse {
namespace {

using Names = std::vector<std::string>;

template <class Item>
std::vector<Item> operator+(std::vector<Item> first, const std::vector<Item>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Parameter tensor(std::string_view name, Arity arity = Arity::kOne) {
  return {name, Holds::kT, arity};
}
Parameter optional(std::string_view name) { return tensor(name, Arity::kOptional); }
Parameter floats(std::string_view name) { return {name, Holds::kFloat, Arity::kOptional}; }
Parameter refused(std::string_view name) {
  return {name, Holds::kFloat, Arity::kOptional, false, true};
}

Names activation(const std::string& name) { return {name, name + "_params"}; }

Names prefixed(const std::string& prefix, Names names) {
  for (std::string& name : names) name = prefix + name;
  return names;
}

[[gnu::cold]] std::vector<OpSpec> make_table() {
  using Inputs = std::vector<Parameter>;
  const Parameter x = tensor("X"), y = tensor("Y"), destination = optional("destination");
  const Inputs tail = {floats("B"),     optional("Z"),   floats("scale"),
                       floats("shift"), floats("slope"), floats("slope2")};
  const Inputs norm_and_snake = {floats("input_norm"), floats("frequency"), floats("frequency2")};
  const Inputs conv_inputs =
      Inputs{{"X", Holds::kTOrFloat}, tensor("W")} + tail +
      Inputs{floats("input_scale"), floats("input_shift"), optional("input_gate"),
             destination,           optional("shortcut"),  optional("shortcut_W")} +
      norm_and_snake +
      Inputs{floats("input_slope"),
             floats("input_frequency"),
             floats("norm_scale"),
             floats("norm_bias"),
             optional("norm_sample_scale"),
             optional("norm_sample_shift"),
             {"output_like", Holds::kOutput, Arity::kOptional}};
  Inputs gemm_inputs = Inputs{x, tensor("W")} + tail;
  gemm_inputs.resize(conv_inputs.size() - 1, refused(""));
  gemm_inputs.push_back(conv_inputs.back());
  const Inputs conv_outputs = {{"Y", Holds::kOutput}, floats("norm")};

  const Names epilogue = activation("activation") + activation("activation2") + Names{"residual"};
  const Names planning = {"math", "tuning"}, window = {"strides", "dilations", "pads"};
  const Names pool_window = window + Names{"kernel_shape", "auto_pad", "ceil_mode"};
  const Names output_range = {"output_start", "output_channels"};
  const Names ranges = output_range + Names{"input_start", "input_channels"};
  const Names norm = {"group_channels", "epsilon"};
  const Names conv =
      window + epilogue + planning + activation("input_activation") + output_range +
      prefixed("pool_", pool_window) +
      Names{"group", "input_layout", "input_start", "residual_start", "shortcut_strides"} +
      prefixed("norm_", norm) + Names{"pad_mode", "kept_filters", "shuffle", "output_layout"};
  return {
      {"FusedConv", conv_inputs, conv_outputs, conv + Names{"auto_pad"}},
      {"FusedConvTranspose", conv_inputs, conv_outputs, conv + Names{"output_padding"}},
      {"FusedGemm", gemm_inputs, {conv_outputs.front()}, epilogue + planning},
      {"MobileConv",
       {x, tensor("W"), floats("B"), optional("expand_W"), floats("expand_B"),
        optional("squeeze_W"), floats("squeeze_B"), optional("excite_W"), floats("excite_B")},
       {y, optional("gate")},
       window + planning + Names{"auto_pad", "group", "input_start"} + activation("activation") +
           activation("expand_activation") + activation("squeeze_activation") +
           activation("excite_activation")},
      {"Pointwise",
       Inputs{x, floats("W")} + tail +
           Inputs{refused("input_scale"), refused("input_shift"), optional("input_gate"),
                  destination, refused("shortcut"), refused("shortcut_W")} +
           norm_and_snake,
       {y},
       epilogue + ranges + Names{"residual_start"} + activation("residual_activation")},
      {"LayerNorm",
       {x, {"scale", Holds::kFloat}, floats("bias")},
       {y},
       {"epsilon", "counted_channels"}},
      {"NormStatistics",
       {x, floats("scale"), floats("bias"), optional("sample_scale"), optional("sample_shift")},
       {{"norm", Holds::kFloat}},
       norm + Names{"input_start", "input_channels"}},
      {"FusedAttention",
       {tensor("Q"),
        tensor("K"),
        tensor("V"),
        floats("bias"),
        floats("mask"),
        {"tokens", Holds::kInt32, Arity::kOptional},
        floats("head_scales")},
       {y},
       {"heads", "key_channels", "value_channels", "starts", "steps", "scale", "zero_nan",
        "min_norm"}},
      {"Pool",
       {x, destination},
       {y},
       pool_window + ranges + Names{"mode", "count_include_pad", "count_overhang"}},
      {"GlobalPool", {x}, {y}, {"mode"}},
      {"ChannelConcat", {tensor("X", Arity::kSeveral)}, {y}, {}},
      {"ChannelGather", {x, {"indices", Holds::kInt32}}, {y}, {}},
      {"ChannelInsert", {x, destination}, {y}, ranges},
      {"ChannelSplit", {x}, {tensor("Y", Arity::kSeveral)}, {"starts", "ends"}},
      {"SpatialResize",
       {x, {"sizes", Holds::kInt64, Arity::kOptional, true}},
       {y},
       {"scales", "mode", "coordinate_transformation_mode", "nearest_mode", "layout"}},
  };
}

}  // namespace

// Never freed: a session may outlive the library's static objects while the process exits.
const std::vector<OpSpec>& op_table() {
  static const auto& table = *new std::vector<OpSpec>(make_table());
  return table;
}

}  // namespace onnxfuse

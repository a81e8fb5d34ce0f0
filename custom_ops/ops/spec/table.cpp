#include "ops/spec/table.hpp"

namespace onnxfuse {
namespace {

using Names = std::vector<std::string>;

template <class Item>
std::vector<Item> operator+(std::vector<Item> first, const std::vector<Item>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Parameter tensor(const std::string& name, Arity arity = Arity::kOne) {
  return {name, Holds::kT, arity};
}
Parameter optional(const std::string& name) { return tensor(name, Arity::kOptional); }
Parameter floats(const std::string& name) { return {name, Holds::kFloat, Arity::kOptional}; }
Parameter refused(const std::string& name) {
  return {name, Holds::kFloat, Arity::kOptional, false, true};
}

Names activation(const std::string& name) { return {name, name + "_params"}; }

Names prefixed(const std::string& prefix, Names names) {
  for (std::string& name : names) name = prefix + name;
  return names;
}

// `attributes` are those of one link.
[[gnu::cold]] OpSpec chain_spec(const Names& attributes) {
  using enum DataType;
  const auto weights = [](const char* name) {
    return Parameter{name, Holds::kWeights, Arity::kOptional};
  };
  const auto bias = [](const char* name) {
    return Parameter{name, Holds::kBias, Arity::kOptional};
  };
  const Parameter inputs[kLinkInputs] = {weights("W"),         bias("B"),
                                         optional("Z"),        optional("destination"),
                                         optional("shortcut"), weights("shortcut_W"),
                                         weights("expand_W"),  bias("expand_B"),
                                         floats("W_scale"),    bias("border_B"),
                                         bias("shortcut_B"),   floats("shortcut_W_scale")};
  OpSpec spec{"ConvChain", {tensor("X")}, {}, {"tuning"}, {}};
  for (const DataType type : {kFloat16, kBFloat16, kUInt8})
    spec.signatures.push_back({type, type, type});
  for (const std::string prefix : kLinkPrefixes) {
    for (const Parameter& input : inputs) spec.inputs.emplace_back(input).name.insert(0, prefix);
    spec.outputs.push_back(prefix.empty() ? tensor("Y") : optional(prefix + "Y"));
    spec.attributes = spec.attributes + prefixed(prefix, attributes);
    if (!prefix.empty()) spec.attributes.push_back(prefix + "transient");
  }
  spec.inputs = spec.inputs + std::vector{floats("input_scale"), floats("input_shift")};
  spec.attributes = spec.attributes + activation("input_activation");
  for (const std::string layer : {"conv1_squeeze_", "conv1_excite_"}) {
    spec.inputs =
        spec.inputs + std::vector{Parameter{layer + "W", Holds::kWeights, Arity::kOptional},
                                  Parameter{layer + "B", Holds::kBias, Arity::kOptional}};
    spec.attributes = spec.attributes + activation(layer + "activation");
  }
  return spec;
}

[[gnu::cold]] std::vector<OpSpec> make_table() {
  using Inputs = std::vector<Parameter>;
  const Parameter x = tensor("X"), y = tensor("Y"), destination = optional("destination");
  const Inputs tail = {floats("B"),     optional("Z"),   floats("scale"),
                       floats("shift"), floats("slope"), floats("slope2")};
  const Inputs norm_and_snake = {floats("input_norm"), floats("frequency"), floats("frequency2")};
  const Inputs conv_inputs =
      Inputs{{"X", Holds::kInput}, tensor("W")} + tail +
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
      prefixed("norm_", norm) +
      Names{"pad_mode", "kept_filters", "shuffle", "output_layout", "output_grid"};

  using enum DataType;
  using Signatures = std::vector<Signature>;
  const Signatures or_bytes = float_signatures() + Signatures{{kUInt8, kUInt8, kUInt8}};
  Signatures gemm_types = float_signatures(), float_inputs;
  for (const DataType type : {kFloat16, kBFloat16}) {
    gemm_types.push_back({type, type, kFloat32});
    float_inputs = float_inputs + Signatures{{type, kFloat32, type}, {type, kFloat32, kFloat32}};
  }
  const Signatures conv_types = gemm_types + float_inputs +
                                Signatures{{kFloat16, kUInt8, kFloat16},
                                           {kFloat16, kUInt8, kFloat32},
                                           {kFloat16, kUInt8, kUInt8},
                                           {kFloat16, kFloat16, kUInt8},
                                           {kFloat16, kFloat32, kUInt8}};
  const Signatures from_bytes = {{kUInt8, kUInt8, kUInt8}, {kUInt8, kUInt8, kFloat16}};
  const Parameter output_like = conv_inputs.back();
  const Inputs quantized_inputs = {x,
                                   {"W", Holds::kInt8},
                                   {"B", Holds::kInt32},
                                   optional("Z"),
                                   {"W_scale", Holds::kFloat},
                                   {"border_B", Holds::kInt32, Arity::kOptional},
                                   destination,
                                   output_like,
                                   optional("shortcut"),
                                   {"shortcut_W", Holds::kInt8, Arity::kOptional},
                                   {"shortcut_B", Holds::kInt32, Arity::kOptional},
                                   floats("shortcut_W_scale")};
  const Names quantized = {"pad_value",     "sum_bounds",  "activation_bounds",
                           "residual_grid", "output_grid", "shortcut_summed"};
  const Names layer =
      window + output_range + Names{"group", "input_start", "residual_start", "shortcut_strides"};
  return {
      {"FusedConv", conv_inputs, conv_outputs, conv + Names{"auto_pad"}, conv_types},
      {"FusedConvTranspose", conv_inputs, conv_outputs, conv + Names{"output_padding"}, conv_types},
      {"FusedGemm", gemm_inputs, {conv_outputs.front()}, epilogue + planning, gemm_types},
      {"QuantizedConv",
       quantized_inputs,
       {conv_outputs.front()},
       layer + quantized + activation("activation") + activation("activation2") + Names{"tuning"},
       from_bytes},
      {"Requantize",
       {{"X", Holds::kInput}, destination, output_like},
       {conv_outputs.front()},
       activation("activation") + ranges + Names{"input_grid", "output_grid"},
       from_bytes + Signatures{{kUInt8, kFloat16, kUInt8}, {kUInt8, kFloat32, kUInt8}}},
      {"MobileConv",
       {x, tensor("W"), floats("B"), optional("expand_W"), floats("expand_B"),
        optional("squeeze_W"), floats("squeeze_B"), optional("excite_W"), floats("excite_B")},
       {y, optional("gate")},
       window + planning + Names{"auto_pad", "group", "input_start"} + activation("activation") +
           activation("expand_activation") + activation("squeeze_activation") +
           activation("excite_activation")},
      chain_spec(layer + quantized + epilogue + activation("expand_activation") +
                 Names{"auto_pad", "op"}),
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
       {x, destination, floats("input_scale"), floats("input_shift")},
       {y},
       pool_window + ranges + activation("input_activation") +
           Names{"mode", "count_include_pad", "count_overhang"},
       or_bytes},
      {"GlobalPool", {x}, {y}, {"mode"}},
      {"ChannelConcat", {tensor("X", Arity::kSeveral)}, {y}, {}, or_bytes},
      {"ChannelGather", {x, {"indices", Holds::kInt32}}, {y}, {}},
      {"ChannelInsert", {x, destination}, {y}, ranges, or_bytes},
      {"ChannelSplit", {x}, {tensor("Y", Arity::kSeveral)}, {"starts", "ends"}, or_bytes},
      {"SpatialResize",
       {x, {"sizes", Holds::kInt64, Arity::kOptional, true}, destination, optional("Z")},
       {y},
       ranges + activation("activation") +
           Names{"residual_start", "scales", "mode", "coordinate_transformation_mode",
                 "nearest_mode", "layout"},
       or_bytes},
  };
}

}  // namespace

std::vector<Signature> float_signatures() {
  std::vector<Signature> signatures;
  for (const DataType type : kFloatTypes) signatures.push_back({type, type, type});
  return signatures;
}

// Never freed: a session may outlive the library's static objects while the process exits.
const std::vector<OpSpec>& op_table() {
  static const auto& table = *new std::vector<OpSpec>(make_table());
  return table;
}

}  // namespace onnxfuse

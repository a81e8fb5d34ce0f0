// MobileConv: a convolution with the expansion before it and the squeeze-excite gate after it.
#include <algorithm>

#include "core/error.hpp"
#include "ort/channel_range.hpp"
#include "ort/convolution.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

// A dense layer is two inputs: its weights, then its bias.
struct LayerInputs {
  size_t index;
  const char *weights, *bias;
};

constexpr LayerInputs kExpand{3, "expand_W", "expand_B"}, kSqueeze{5, "squeeze_W", "squeeze_B"},
    kExcite{7, "excite_W", "excite_B"};

Activation read_plain_activation(const Node& node, const char* name) {
  const Activation activation = read_activation(node, name);
  require(activation.kind != ActivationKind::kPRelu, name, " cannot be PRelu");
  return activation;
}

// A matrix, or an absent tensor if the layer is left out.
Tensor layer_weights(Call& call, const LayerInputs& inputs) {
  const Tensor w = call.optional_input(inputs.index, inputs.weights);
  require(w.present || !call.has_input(inputs.index + 1), "input ", inputs.bias, " needs ",
          inputs.weights);
  if (w) w.require_rank(2, 2);
  return w;
}

// Binds a layer that reads `channels`, and returns how many it makes: 0 if it is left out.
int64_t bind_layer(Call& call, const LayerInputs& inputs, const Tensor& w, DataType type,
                   int64_t channels, DenseLayer& layer) {
  if (!w) return 0;
  w.require_type(type);
  require(w.shape[1] == channels && w.shape.elements() > 0, inputs.weights, " has shape ", w.shape,
          ", but must have ", channels, " columns and not be empty");
  layer = {w.data, channel_input(call, inputs.index + 1, inputs.bias, w.shape[0])};
  return w.shape[0];
}

class MobileConv final : public Operator {
 public:
  explicit MobileConv(const Node& node)
      : geometry_(node, false),
        activation_(read_plain_activation(node, "activation")),
        expand_activation_(read_plain_activation(node, "expand_activation")),
        squeeze_activation_(read_plain_activation(node, "squeeze_activation")),
        excite_activation_(read_plain_activation(node, "excite_activation")),
        allow_tf32_(node.choice("math", {"tf32", "fp32"}) == 0),
        input_start_(read_channel(node, "input_start")),
        outputs_(node.output_count()),
        constants_(node, {1, 2, 3, 4, 5, 6, 7, 8}),
        planner_(node.texts("tuning")) {}

  void compute(Call& call) const override {
    Tensor x = call.input(kX, "X");
    const Tensor w = call.input(kW, "W"), expand = layer_weights(call, kExpand);
    const DataType type = w.type();
    x.require_type(type), x.require_rank(3, kMaxRank);
    ConvProblem problem{.type = type,
                        .input_type = type,
                        .allow_tf32 = allow_tf32_ || type != DataType::kFloat32,
                        .constant_weights = constants_.hold(call),
                        .epilogue = {.first = activation_}};
    if (input_start_) problem.input_gap = narrow(x, input_start_, channels_read(w, expand));
    ConvBuffers buffers{.input = x.data, .weights = w.data};
    const int64_t expanded =
        bind_layer(call, kExpand, expand, type, x.shape.channels(), buffers.expand);
    if (expanded) problem.expansion = {x.shape.channels(), expand_activation_};
    const Shape shape =
        geometry_.fit(expanded ? x.shape.with_channels(expanded) : x.shape, w, problem);
    buffers.epilogue.bias = channel_input(call, kB, "B", problem.filters);

    const Tensor squeeze = layer_weights(call, kSqueeze), excite = layer_weights(call, kExcite);
    const int64_t hidden =
        bind_layer(call, kSqueeze, squeeze, type, problem.filters, buffers.squeeze);
    const int64_t gates = bind_layer(call, kExcite, excite, type, hidden, buffers.excite);
    require(gates == (hidden ? problem.filters : 0), "excite_W has ", gates, " rows, but W has ",
            problem.filters);
    require(outputs_ == (hidden ? 2 : 1),
            "the output gate must be given when, and only when, squeeze_W is");
    buffers.output = call.output(0, shape, type);
    if (hidden) {
      problem.excitation = {hidden, squeeze_activation_, excite_activation_};
      Shape gate = shape;
      for (int axis = 1; axis < gate.rank() - 1; ++axis) gate[axis] = 1;
      buffers.gate_output = call.output(1, gate, type);
      require(buffers.gate_output || gate.elements() == 0, "the output gate has no name");
    }
    if (shape.elements()) Convolver(call, planner_).run(problem, buffers);
  }

 private:
  int64_t channels_read(const Tensor& w, const Tensor& expand) const {
    if (expand) return expand.shape.channels();
    w.require_rank(3, kMaxRank);
    return std::min(w.shape.channels(), kMaxAxisLength) * geometry_.groups();
  }

  ConvGeometry geometry_;
  Activation activation_, expand_activation_, squeeze_activation_, excite_activation_;
  bool allow_tf32_;
  std::optional<int64_t> input_start_;
  size_t outputs_;
  ConstantInputs constants_;
  mutable ConvPlanner planner_;
};

}  // namespace

std::unique_ptr<Operator> make_mobile_conv(const Node& node) {
  return std::make_unique<MobileConv>(node);
}

}  // namespace onnxfuse::ort

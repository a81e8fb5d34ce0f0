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
  std::string_view step, weights, bias;
};

constexpr LayerInputs kExpand{"expand", "expand_W", "expand_B"},
    kSqueeze{"squeeze", "squeeze_W", "squeeze_B"}, kExcite{"excite", "excite_W", "excite_B"};

// A matrix, or an absent tensor if the layer is left out.
Tensor layer_weights(Call& call, const LayerInputs& inputs) {
  const Tensor w = call.optional_input(inputs.weights);
  require(w.present || !call.has_input(inputs.bias), "input ", inputs.bias, " needs ",
          inputs.weights);
  if (w) w.require_rank(2, 2);
  return w;
}

// How many channels a layer makes of `channels`: 0 if it is left out.
int64_t layer_filters(const Tensor& w, DataType type, int64_t channels) {
  if (!w) return 0;
  w.require_type(type);
  require(w.shape[1] == channels && w.shape.elements() > 0, w.name, " has shape ", w.shape,
          ", but must have ", channels, " columns and not be empty");
  return w.shape[0];
}

void bind_layer(Call& call, const LayerInputs& inputs, const Tensor& w, Block& block) {
  block.address(inputs.step, Operand::kW) = w.data;
  block.address(inputs.step, Operand::kB) = channel_input(call, inputs.bias, w.shape[0]);
}

class MobileConv final : public Convolution {
 public:
  explicit MobileConv(const Node& node)
      : Convolution(node),
        geometry_(node, false),
        activation_(read_plain_activation(node, "activation")),
        expand_activation_(read_plain_activation(node, "expand_activation")),
        squeeze_activation_(read_plain_activation(node, "squeeze_activation")),
        excite_activation_(read_plain_activation(node, "excite_activation")),
        math_(node),
        input_start_(read_channel(node, "input_start")),
        outputs_(node.output_count()),
        constants_(node, {"W", "B", kExpand.weights, kExpand.bias, kSqueeze.weights, kSqueeze.bias,
                          kExcite.weights, kExcite.bias}) {}

  void enqueue(Call& call, Convolver& convolver) const override {
    Tensor x = call.input("X");
    const Tensor w = call.input("W"), expand = layer_weights(call, kExpand);
    const DataType type = w.type();
    x.require_type(type), x.require_rank(3, kMaxRank);
    ConvProblem problem{.types = {type, type, type},
                        .allow_tf32 = math_.allows_tf32(call, type),
                        .constant_weights = constants_.hold(call),
                        .epilogue = {.first = activation_}};
    if (input_start_) problem.input_gap = narrow(x, input_start_, channels_read(w, expand));
    const int64_t expanded = layer_filters(expand, type, x.shape.channels());
    const Shape shape =
        geometry_.fit(expanded ? x.shape.with_channels(expanded) : x.shape, w, problem);
    Block block(problem);
    if (expanded) {
      add_expansion(block, x.shape.channels(), expand_activation_);
      bind_layer(call, kExpand, expand, block);
    }
    block.address("", Operand::kX) = x.data, block.address("", Operand::kW) = w.data;
    block.address("", Operand::kB) = channel_input(call, "B", problem.filters);

    const Tensor squeeze = layer_weights(call, kSqueeze), excite = layer_weights(call, kExcite);
    const int64_t hidden = layer_filters(squeeze, type, problem.filters);
    const int64_t gates = layer_filters(excite, type, hidden);
    require(gates == (hidden ? problem.filters : 0), "excite_W has ", gates, " rows, but W has ",
            problem.filters);
    require(call.link || outputs_ == (hidden ? 2 : 1),
            "the output gate must be given when, and only when, squeeze_W is");
    block.address("", Operand::kY) = call.output(0, shape, type);
    if (hidden) {
      add_gate(block, hidden, squeeze_activation_, excite_activation_);
      bind_layer(call, kSqueeze, squeeze, block), bind_layer(call, kExcite, excite, block);
      Shape gate = shape;
      for (int axis = 1; axis < gate.rank() - 1; ++axis) gate[axis] = 1;
      const void* result = block.address(kExcite.step, Operand::kY) = call.output(1, gate, type);
      require(result || gate.elements() == 0, "the output gate has no name");
    }
    if (shape.elements()) convolver.waiting.push_back({std::move(block)});
  }

 private:
  int64_t channels_read(const Tensor& w, const Tensor& expand) const {
    if (expand) return expand.shape.channels();
    w.require_rank(3, kMaxRank);
    return std::min(w.shape.channels(), kMaxAxisLength) * geometry_.groups();
  }

  ConvGeometry geometry_;
  Activation activation_, expand_activation_, squeeze_activation_, excite_activation_;
  Math math_;
  std::optional<int64_t> input_start_;
  size_t outputs_;
  ConstantInputs constants_;
};

}  // namespace

std::unique_ptr<Operator> make_mobile_conv(const Node& node) {
  return std::make_unique<MobileConv>(node);
}

}  // namespace onnxfuse::ort

#include "core/error.hpp"
#include "ops/layer_norm.hpp"
#include "ort/epilogue.hpp"
#include "ort/norm.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

class LayerNormOperator final : public Operator {
 public:
  explicit LayerNormOperator(const Node& node)
      : epsilon_(read_epsilon(node, "epsilon")),
        counted_(node.integer("counted_channels")),
        constants_(node, {"scale", "bias"}) {}

  void compute(Call& call) const override {
    const Tensor x = call.input("X");
    x.require_rank(2, kMaxRank);
    LayerNorm norm{.type = x.type(),
                   .rows = x.shape.with_channels(1).elements(),
                   .channels = x.shape.channels(),
                   .counted = counted_.value_or(x.shape.channels()),
                   .epsilon = epsilon_,
                   .input = x.data,
                   .scale = channel_input(call, "scale", x.shape.channels()),
                   .bias = channel_input(call, "bias", x.shape.channels())};
    require(norm.scale != nullptr, "input 1 (scale) is missing");
    require(!counted_ || (norm.counted >= 1 && norm.counted <= norm.channels),
            "attribute counted_channels is ", norm.counted, ", but X has ", norm.channels,
            " channels");
    norm.constant_vectors = constants_.hold(call);
    norm.output = call.output(0, x.shape, norm.type);
    if (const int64_t elements = x.shape.elements()) call.launch_step(norm, 7.0 * double(elements));
  }

 private:
  float epsilon_;
  std::optional<int64_t> counted_;
  ConstantInputs constants_;
};

}  // namespace

std::unique_ptr<Operator> make_layer_norm(const Node& node) {
  return std::make_unique<LayerNormOperator>(node);
}

}  // namespace onnxfuse::ort

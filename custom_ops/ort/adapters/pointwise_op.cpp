#include "core/error.hpp"
#include "ort/channel_range.hpp"
#include "ort/epilogue.hpp"
#include "ort/norm.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

class PointwiseOperator final : public Operator {
 public:
  explicit PointwiseOperator(const Node& node)
      : epilogue_(read_epilogue(node)),
        residual_activation_(read_plain_activation(node, "residual_activation")),
        source_(node),
        residual_start_(read_channel(node, "residual_start")),
        destination_(node) {}

  void compute(Call& call) const override {
    require(!call.has_input("input_scale") && !call.has_input("input_shift"),
            "it has an input_scale or an input_shift, but this op takes neither");
    require(!call.has_input("shortcut") && !call.has_input("shortcut_W"),
            "it has a shortcut, but this op takes none");
    Tensor x = call.input("X"), z = call.optional_input("Z");
    x.require_rank(2, kMaxRank);
    require(z.present || !residual_start_, "attribute residual_start needs the input Z");
    require(z.present || residual_activation_ == Activation{},
            "attribute residual_activation needs the input Z");
    const int64_t x_gap = source_.narrow(x), channels = x.shape.channels();
    const int64_t z_gap = narrow(z, residual_start_, channels);
    Pointwise step = bind_epilogue(call, epilogue_, x.shape, x.type(), z);
    require(!destination_.is_range() || step.output_shape.channels() == channels, "Z has shape ",
            z.shape, ", but with output_start it cannot have more channels than X");
    step.input = x.data, step.input_gap = x_gap, step.residual_gap = z_gap;
    step.residual_activation = residual_activation_;
    step.norm = norm_input(call, x.shape);
    step.gate = gate_input(call, x.shape, step.type).data;
    step.multiplier = {channel_input(call, "W", channels), channels == 1};
    const Range<void> y = destination_.open(call, step.output_shape, step.type);
    if (!y.data) return;
    step.output = y.data, step.output_gap = y.gap;
    const double results = double(step.output_shape.elements());
    const double operands = double(x.shape.elements() + (z ? z.shape.elements() : 0));
    // The trace would count all of a tensor that holds a range.
    const bool has_range = x_gap || z_gap || y.gap;
    call.launch_step(step, results, has_range ? (operands + results) * size_of(step.type) : 0);
  }

 private:
  Epilogue epilogue_;
  Activation residual_activation_;
  Source source_;
  std::optional<int64_t> residual_start_;
  Destination destination_;
};

}  // namespace

std::unique_ptr<Operator> make_pointwise(const Node& node) {
  return std::make_unique<PointwiseOperator>(node);
}

}  // namespace onnxfuse::ort

#include "ort/epilogue.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

class PointwiseOperator final : public Operator {
 public:
  explicit PointwiseOperator(const Node& node) : epilogue_(read_epilogue(node)) {}

  void compute(Call& call) const override {
    const Tensor x = call.input(kX, "X");
    x.require_rank(2, kMaxRank);
    Pointwise step =
        bind_epilogue(call, epilogue_, x.shape, x.type(), call.optional_input(kZ, "Z"));
    step.input = x.data;
    step.multiplier = {channel_input(call, kW, "W", x.shape.channels()), x.shape.channels() == 1};
    step.output = call.output(0, step.output_shape, step.type);
    if (const int64_t elements = step.output_shape.elements())
      call.launch_step(step, double(elements));
  }

 private:
  Epilogue epilogue_;
};

}  // namespace

std::unique_ptr<Operator> make_pointwise(const Node& node) {
  return std::make_unique<PointwiseOperator>(node);
}

}  // namespace onnxfuse::ort

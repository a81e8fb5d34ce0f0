#include "ort/channel_range.hpp"
#include "ort/norm.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

class NormStatisticsOperator final : public Operator {
 public:
  explicit NormStatisticsOperator(const Node& node)
      : source_(node), output_(node, NormOutput::kOwnOp) {}

  void compute(Call& call) const override {
    Tensor x = call.input("X");
    x.require_rank(3, kMaxRank);
    const int64_t gap = source_.narrow(x);
    auto norm = output_.open(call, x.shape, x.type());
    if (!norm) return;
    norm->input = x.data, norm->input_gap = gap;
    launch_statistics(call, *norm);
  }

 private:
  Source source_;
  NormOutput output_;
};

}  // namespace

std::unique_ptr<Operator> make_norm_statistics(const Node& node) {
  return std::make_unique<NormStatisticsOperator>(node);
}

}  // namespace onnxfuse::ort

#include <cmath>

#include "core/error.hpp"
#include "ops/attention.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

int count_of(const Node& node, const char* name) {
  const int64_t count = node.integer(name).value_or(0);
  require(count >= 1 && count <= kMaxWindowValue, "attribute ", name, " must be given, from 1 to ",
          kMaxWindowValue);
  return int(count);
}

// Kernels count rows and blocks in 32 bits.
int countable(int64_t count) {
  require(count <= INT32_MAX, "a tensor has ", count,
          " elements, but this op takes fewer than 2^31; use a smaller batch");
  return int(count);
}

int positions_of(const Tensor& tensor) {
  Shape sample = tensor.shape.with_channels(1);
  sample[0] = 1;
  return countable(sample.elements());
}

Attention::Term read_term(Call& call, const char* name, const Attention& a) {
  const Tensor term = call.optional_input(name);
  if (!term) return {};
  term.require_rank(4, 4);
  const Shape& shape = term.shape;
  const bool repeats = a.sequences == 0 || (shape[0] > 0 && a.sequences % shape[0] == 0);
  require(repeats && (shape[1] == 1 || shape[1] == a.heads) &&
              (shape[2] == 1 || shape[2] == a.queries) && shape[3] == a.keys,
          "input ", name, " has shape ", shape, ", but the scores have ", a.sequences,
          " sequences, ", a.heads, " heads, ", a.queries, " queries and ", a.keys, " keys");
  return {.data = static_cast<const float*>(term.data),
          .period = shape[0],
          .sequence_stride = shape[1] * shape[2] * shape[3],
          .head_stride = shape[1] > 1 ? shape[2] * shape[3] : 0,
          .query_stride = shape[2] > 1 ? shape[3] : 0};
}

class AttentionOperator final : public Operator {
 public:
  explicit AttentionOperator(const Node& node)
      : settings_{.heads = count_of(node, "heads"),
                  .key_channels = count_of(node, "key_channels"),
                  .value_channels = count_of(node, "value_channels"),
                  .scale = node.real("scale").value_or(1),
                  .zero_nan = node.flag("zero_nan")},
        starts_(node.integers("starts", 0, kMaxAxisLength)),
        steps_(node.integers("steps", 0, kMaxAxisLength)) {
    require(std::isfinite(settings_.scale) && settings_.scale > 0, "attribute scale is ",
            settings_.scale, ", but must be finite and positive");
    if (const auto least = node.real("min_norm")) {
      require(std::isfinite(*least) && *least >= 0, "attribute min_norm is ", *least,
              ", but must be finite and not negative");
      settings_.min_norm = *least;
    }
    require(starts_.size() == 3 && steps_.size() == 3,
            "attributes starts and steps must each have three values");
  }

  void compute(Call& call) const override {
    const Tensor q = call.input("Q"), k = call.input("K"), v = call.input("V");
    Attention a = settings_;
    a.type = q.type();
    a.q = operand(q, 0, a.type, a.key_channels);
    a.k = operand(k, 1, a.type, a.key_channels);
    a.v = operand(v, 2, a.type, a.value_channels);
    a.queries = positions_of(q), a.keys = positions_of(k);
    require(k.shape[0] == q.shape[0] && v.shape[0] == q.shape[0] && positions_of(v) == a.keys,
            "inputs Q, K and V have shapes ", q.shape, ", ", k.shape, " and ", v.shape,
            ", but need one batch size, and a value for each key");
    require(a.keys > 0, "input K has shape ", k.shape, ", so there is no key");
    if (const Tensor tokens = call.optional_input("tokens")) {
      tokens.require_rank(2, 2);
      require(tokens.shape.elements() == a.queries && a.keys == a.queries,
              "input tokens has shape ", tokens.shape, ", but a sample has ", a.queries,
              " queries and ", a.keys, " keys");
      a.tokens = static_cast<const int32_t*>(tokens.data);
      a.groups = int(tokens.shape[0]);
      a.queries = a.keys = int(tokens.shape[1]);
    }
    a.sequences = countable(q.shape[0] * a.groups);
    a.terms[0] = read_term(call, "bias", a), a.terms[1] = read_term(call, "mask", a);
    a.head_scales = channel_input(call, "head_scales", a.heads);
    const Shape result = q.shape.with_channels(a.result().pitch);
    const int elements = countable(result.elements());
    a.output = call.output(0, result, a.type);
    const double scores = double(a.sequences) * a.heads * a.queries * a.keys;
    if (elements) call.launch_step(a, 2 * scores * (a.key_channels + a.value_channels));
  }

 private:
  Attention::Operand operand(const Tensor& x, int index, DataType type, int channels) const {
    x.require_type(type);
    x.require_rank(3, kMaxRank);
    countable(x.shape.elements());
    const int64_t end = starts_[index] + (settings_.heads - 1) * steps_[index] + channels;
    require(end <= x.shape.channels(), "the last head of input ", x.name, " ends at channel ", end,
            ", but its shape is ", x.shape);
    return {static_cast<const char*>(x.data) + starts_[index] * size_of(type), x.shape.channels(),
            steps_[index]};
  }

  Attention settings_;
  std::vector<int64_t> starts_, steps_;
};

}  // namespace

std::unique_ptr<Operator> make_fused_attention(const Node& node) {
  return std::make_unique<AttentionOperator>(node);
}

}  // namespace onnxfuse::ort

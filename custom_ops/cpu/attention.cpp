#include "ops/attention.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace onnxfuse {
namespace {

// One head's keys or values as floats, with the tokens in order.
template <class T>
std::vector<float> gather(const Attention& a, const Attention::Operand& operand, int channels,
                          int sequence, int head) {
  const auto rows = a.rows_of(sequence, a.keys);
  std::vector<float> values(size_t(a.keys) * channels);
  for (int key = 0; key < a.keys; ++key)
    std::copy_n(head_of<T>(operand, rows[key], head), channels, &values[size_t(key) * channels]);
  return values;
}

template <class T> void attend(const Attention& a, int sequence, int head) {
  const auto k = gather<T>(a, a.k, a.key_channels, sequence, head);
  const auto v = gather<T>(a, a.v, a.value_channels, sequence, head);
  const auto rows = a.rows_of(sequence, a.queries);
  std::vector<float> q(a.key_channels), scores(a.keys);
  std::vector<double> sums(a.value_channels);
  const auto factor_of = [&](const float* x) {
    return a.factor_for(float(std::inner_product(x, x + q.size(), x, 0.0)));
  };
  std::vector<float> k_factors(a.keys);
  for (size_t key = 0; key < scores.size(); ++key) k_factors[key] = factor_of(&k[key * q.size()]);
  for (int query = 0; query < a.queries; ++query) {
    std::copy_n(head_of<T>(a.q, rows[query], head), q.size(), q.begin());
    const float q_factor = factor_of(q.data());
    float peak = -INFINITY;
    for (size_t key = 0; key < scores.size(); ++key) {
      double product = 0;
      for (size_t c = 0; c < q.size(); ++c) product += double(q[c]) * k[key * q.size() + c];
      scores[key] = float(product * q_factor * k_factors[key] * a.scale_of(head));
      for (const auto& term : a.terms)
        if (term.data) scores[key] += term.at(sequence, head)[query * term.query_stride + key];
      peak = std::max(peak, scores[key]);
    }
    double total = 0;
    std::ranges::fill(sums, 0);
    for (size_t key = 0; key < scores.size(); ++key) {
      const double weight = std::exp(scores[key] - peak);
      total += weight;
      for (size_t c = 0; c < sums.size(); ++c) sums[c] += weight * v[key * sums.size() + c];
    }
    T* y = head_of<T>(a.result(), rows[query], head);
    const bool is_void = a.zero_nan && !(total > 0);
    for (size_t c = 0; c < sums.size(); ++c) y[c] = T(is_void ? 0 : float(sums[c] / total));
  }
}

}  // namespace

const char* run_on_cpu(const Attention& attention) {
  with_type(attention.type, [&]<class T>(T) {
    for (int sequence = 0; sequence < attention.sequences; ++sequence)
      for (int head = 0; head < attention.heads; ++head) attend<T>(attention, sequence, head);
  });
  return "cpu_attention";
}

}  // namespace onnxfuse

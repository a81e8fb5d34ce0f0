#include "ops/layer_norm.hpp"

#include <cmath>

namespace onnxfuse {
namespace {

// The sums are doubles, so that a long one does not drift.
template <class T> void normalize_row(const LayerNorm& norm, const T* x, T* y) {
  double sum = 0, squares = 0;
  for (int64_t c = 0; c < norm.counted; ++c) sum += float(x[c]);
  const double mean = sum / double(norm.counted);
  const auto centred = [&](int64_t c) { return float(x[c]) - mean; };
  for (int64_t c = 0; c < norm.counted; ++c) squares += centred(c) * centred(c);
  const double factor = 1 / std::sqrt(squares / double(norm.counted) + norm.epsilon);
  for (int64_t c = 0; c < norm.channels; ++c)
    y[c] = T(float(centred(c) * factor) * norm.scale[c] + (norm.bias ? norm.bias[c] : 0));
}

}  // namespace

const char* run_on_cpu(const LayerNorm& norm) {
  with_type(norm.type, [&]<class T>(T) {
    for (int64_t at = 0; at < norm.rows * norm.channels; at += norm.channels)
      normalize_row(norm, static_cast<const T*>(norm.input) + at,
                    static_cast<T*>(norm.output) + at);
  });
  return "cpu_layer_norm";
}

}  // namespace onnxfuse

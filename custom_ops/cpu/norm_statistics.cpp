#include "ops/norm_statistics.hpp"

#include <cmath>

namespace onnxfuse {
namespace {

// The mean of `term` over the group that starts at x. A double does not drift in a long sum.
template <class T, class Term>
double group_mean(const NormStatistics& norm, const T* x, Term term) {
  double sum = 0;
  for (int64_t pixel = 0; pixel < norm.area; ++pixel, x += norm.input_pitch())
    for (int64_t c = 0; c < norm.group_channels; ++c) sum += term(double(float(x[c])));
  return sum / double(norm.area * norm.group_channels);
}

template <class T> void finish_group(const NormStatistics& norm, int64_t sample, int64_t first) {
  const T* x = static_cast<const T*>(norm.input) + sample * norm.area * norm.input_pitch() + first;
  const double mean = group_mean(norm, x, [](double value) { return value; });
  const double variance =
      group_mean(norm, x, [=](double value) { return (value - mean) * (value - mean); });
  float* output = norm.output + sample * 2 * norm.channels;
  for (int64_t c = first; c < first + norm.group_channels; ++c) {
    const auto own = [&](const SampleValues& given, float absent) {
      const T* values = static_cast<const T*>(given.values);
      return values ? float(values[sample * given.pitch + c]) : absent;
    };
    const double factor = own(norm.sample_scale, 1);
    const double scale = (norm.scale ? norm.scale[c] : 1) / std::sqrt(variance + norm.epsilon);
    const double shift = (norm.bias ? norm.bias[c] : 0) - mean * scale;
    output[c] = float(scale * factor);
    output[norm.channels + c] = float(shift * factor + own(norm.sample_shift, 0));
  }
}

}  // namespace

const char* run_on_cpu(const NormStatistics& norm) {
  with_type(norm.type, [&]<class T>(T) {
    for (int64_t sample = 0; sample < norm.batch; ++sample)
      for (int64_t first = 0; first < norm.channels; first += norm.group_channels)
        finish_group<T>(norm, sample, first);
  });
  return "cpu_norm_statistics";
}

}  // namespace onnxfuse

#include "cpu/conv.hpp"

#include <algorithm>
#include <vector>

#include "ops/bytes/reference.hpp"

namespace onnxfuse {
namespace {

// As float32 [tap, channel in group, filter], so that the innermost loop runs along the filters.
template <class T>
std::vector<float> transpose_weights(const ConvProblem& problem, const ConvBuffers& buffers) {
  const int64_t terms = problem.taps() * problem.group_channels();
  const T* from = buffers.get<T>(Operand::kW);
  std::vector<float> weights(terms * problem.filters);
  for (int64_t filter = 0; filter < problem.filters; ++filter)
    for (int64_t term = 0; term < terms; ++term)
      weights[term * problem.filters + filter] = float(*from++);
  return weights;
}

// One sample after the prologue, as channels-last float32.
template <class T>
void prepare_sample(const ConvProblem& problem, const ConvBuffers& buffers, int64_t sample,
                    float* prepared) {
  for (int64_t pixel = 0; pixel < problem.input_area(); ++pixel)
    for (int64_t channel = 0; channel < problem.channels; ++channel)
      *prepared++ = prepared_input<T>(problem, buffers, sample, pixel, channel);
}

void add_tap(const ConvProblem& problem, const float* pixel, const float* weights,
             float* __restrict__ sums) {
  const int64_t channels = problem.group_channels(), filters = problem.group_filters();
  for (int64_t first = 0; first < problem.filters; first += filters)
    for (int64_t c = 0; c < channels; ++c) {
      const float x = *pixel++, *row = weights + c * problem.filters;
      for (int64_t filter = first; filter < first + filters; ++filter)
        sums[filter] += x * row[filter];
    }
}

template <class T>
void store(const ConvProblem& problem, const ConvBuffers& buffers, int64_t index, float value) {
  const bool in_order = problem.store == Store{} && !problem.output_gap;
  if (const int64_t at = in_order ? index : stored_position(problem, index); at >= 0)
    store_element<T>(problem, buffers, at, value);
}

template <class T> void convolve(const ConvProblem& problem, const ConvBuffers& buffers) {
  const auto& [depth, height, width] = problem.axes;
  const std::vector<float> weights = transpose_weights<T>(problem, buffers);
  std::vector<float> prepared(problem.input_area() * problem.channels), sums(problem.filters);
  int64_t index = 0;
  for (int64_t sample = 0; sample < problem.batch; ++sample) {
    prepare_sample<T>(problem, buffers, sample, prepared.data());
    for (int64_t pixel = 0; pixel < problem.output_area(); ++pixel) {
      const int64_t at[3] = {pixel / (width.output * height.output),
                             pixel / width.output % height.output, pixel % width.output};
      std::ranges::fill(sums, 0.f);
      each_tap(problem, at, [&](int64_t tap, int64_t source) {
        add_tap(problem, prepared.data() + source * problem.channels,
                weights.data() + tap * problem.group_channels() * problem.filters, sums.data());
      });
      for (int64_t filter = 0; filter < problem.filters; ++filter)
        store<T>(problem, buffers, index++,
                 finish_element<T>(problem, buffers, sample, at, filter, sums[filter]));
    }
  }
}

template <> void convolve<int8_t>(const ConvProblem& problem, const ConvBuffers& buffers) {
  for (int64_t index = 0; index < problem.output_pixels() * problem.filters; ++index)
    write_element<int8_t>(problem, buffers, index);
}

}  // namespace

const char* run_on_cpu(const ConvProblem& problem, const ConvBuffers& buffers) {
  with_type_or<int8_t>(problem.types.weights, [&]<class T>(T) { convolve<T>(problem, buffers); });
  return "cpu_conv";
}

const char* run_on_cpu(const ResultStore& step) {
  const ConvProblem& problem = step.problem;
  ConvBuffers buffers;
  buffers[Operand::kY] = step.output;
  with_type(problem.types.weights, [&]<class T>(T) {
    for (int64_t index = 0; index < problem.output_pixels() * problem.filters; ++index)
      store<T>(problem, buffers, index, float(static_cast<const T*>(step.result)[index]));
  });
  return "cpu_store";
}

}  // namespace onnxfuse

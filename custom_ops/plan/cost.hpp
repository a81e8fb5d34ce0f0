// Terms that the kernels' cost models share. Times are microseconds on an H100.
//
// Each model's form follows its kernel, and its constants are a least-squares fit to the measured
// times of some 1,300 layers. So they rank kernels well, and need not be the hardware's own
// figures.
#pragma once

#include <cmath>

#include "core/family.hpp"
#include "ops/block.hpp"

namespace onnxfuse {

// What an estimate is made for.
struct Pricing {
  const Device& device;
  Family family;
};

}  // namespace onnxfuse

namespace onnxfuse::cost {

inline constexpr double kClocksPerMicrosecond = 1755;

// The time of activities that overlap, but not perfectly.
template <class... Times> double overlapped(Times... times) {
  return std::cbrt(((1.0 * times * times * times) + ...));
}

// The time to move this many distinct bytes: L2 serves what fits, and device memory the rest.
inline double traffic(double bytes, const Pricing& pricing) {
  const Device& device = pricing.device;
  const double cached = std::fmin(bytes, device.l2_bytes * 0.5);
  return (cached / 4.5e6 + (bytes - cached) / 2.4e6) * 132 / device.multiprocessors;
}

// The time to move each input, weight, residual and output once.
inline double memory(const Block& block, const Pricing& pricing) {
  return traffic(block.bytes(), pricing);
}

// The time of a kernel that only moves memory.
inline double simple_pass(double bytes, const Pricing& pricing) {
  return 1.8 + traffic(bytes, pricing);
}

// The time of a step that is no convolution.
inline double pool(const Step& step, const Pricing& pricing) {
  return simple_pass(with_pool(step, [](const auto& op) { return op.bytes(); }), pricing);
}

// The time of prepare_input().
inline double preparation(const ConvProblem& problem, const Pricing& pricing) {
  const double elements = 1.0 * problem.input_pixels() * problem.channels;
  return simple_pass(elements * (size_of(problem.types.input) + size_of(problem.types.weights)),
                     pricing);
}

}  // namespace onnxfuse::cost

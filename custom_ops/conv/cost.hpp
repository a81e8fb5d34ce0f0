// Terms that the kernels' cost models share. Times are microseconds on an H100.
#pragma once

#include <cmath>

#include "conv/problem.hpp"
#include "core/device.hpp"

namespace onnxfuse::cost {

inline constexpr double kClocksPerMicrosecond = 1755;

// The time of two activities that overlap, but not perfectly.
inline double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

// The time to move this many distinct bytes: L2 serves what fits, and device memory the rest.
inline double traffic(double bytes, const Device& device) {
  const double cached = std::fmin(bytes, device.l2_bytes * 0.5);
  return (cached / 4.5e6 + (bytes - cached) / 2.4e6) * 132 / device.multiprocessors;
}

// The time to move each input, weight, residual and output once.
inline double memory(const ConvProblem& problem, const Device& device) {
  return traffic(problem.bytes(), device);
}

// The time of a kernel that only moves memory.
inline double simple_pass(double bytes, const Device& device) {
  return 1.8 + traffic(bytes, device);
}

// The time of prepare_input().
inline double preparation(const ConvProblem& problem, const Device& device) {
  const double elements = 1.0 * problem.input_pixels() * problem.channels;
  return simple_pass(elements * (size_of(problem.input_type) + size_of(problem.type)), device);
}

}  // namespace onnxfuse::cost

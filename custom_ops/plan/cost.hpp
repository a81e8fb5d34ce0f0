// What the kernels' cost models share: the device's rates, and times that follow from them.
//
// A model counts its kernel's work, and a term is the price of one unit of it: clocks, microseconds
// or a plain factor. Terms are fitted to rank kernels, and need not be the hardware's own figures.
// See docs/cost-models.md.
#pragma once

#include <cmath>

#include "ops/block.hpp"
#include "plan/terms.hpp"

namespace onnxfuse {

// Dense float16 FLOPs with float32 sums, for each multiprocessor and clock.
int tensor_flops_per_clock(const Device& device);

// What an estimate is made for.
struct Pricing {
  const Device& device;
  Family family;
  std::span<const double> values = cost::fitted_values(family);
  int tensor_rate = tensor_flops_per_clock(device);

  double operator[](cost::Term term) const { return values[int(term)]; }
};

}  // namespace onnxfuse

namespace onnxfuse::cost {

inline constexpr int kWarpThreads = 32, kWarpgroupThreads = 128;
inline constexpr int kSectorBytes = 32, kLineBytes = 128;
// Of the sum, in one tensor-core product.
inline constexpr int kProductBytes = 32;

// One block would take longer than a second launch, over more bytes of a norm's input or more
// entries of its partial sums. The entries are then joined in runs first.
inline constexpr int64_t kQuickNormBytes = 64 * 1024;
inline constexpr int64_t kMostFinishEntries = 16 * 1024, kFinishRunEntries = 2048;

// The time of activities that overlap, but not perfectly.
template <class... Times> double overlapped(Times... times) {
  return std::cbrt(((1.0 * times * times * times) + ...));
}

// The share of an effect that sets in as `amount` passes `midpoint`: from 0, by a half, to 1.
inline double onset(double amount, double midpoint) {
  const double square = amount * amount / (midpoint * midpoint);
  return square * square / (1 + square * square);
}

// The clocks that one multiprocessor's tensor cores need for `sums` sums of `bytes` each.
inline double tensor_clocks(double sums, double bytes, const Pricing& pricing) {
  return sums * bytes / pricing.tensor_rate;  // two FLOPs for every two bytes, in TF32 as well
}

// A factor on the estimate of a portable kernel that stands in for one of Hopper's.
double stand_in(const Pricing& pricing);

// These return microseconds.
double from_clocks(double clocks, const Pricing& pricing);
// To move bytes between L2 and the multiprocessors.
double l2_traffic(double bytes, const Pricing& pricing);
// To move each input, weight, residual and output once. L2 serves what fits.
double memory(const Block& block, const Pricing& pricing);
// Of a step that is a max pool or a mean.
double pool(const Step& step, const Pricing& pricing);
// Of prepare_input().
double preparation(const ConvProblem& problem, const Pricing& pricing);
// Of finish_norm(), for `groups` in all samples that have `entries` of partial sums each.
double finish_norm(int64_t entries, int64_t groups, const Pricing& pricing);
// Of run_on_gpu() for each of these.
double statistics(const NormStatistics& norm, const Pricing& pricing);
double store(const ResultStore& step, const Pricing& pricing);
// Of a Pointwise step that updates the problem's result where it lies.
double update(const ConvProblem& problem, const Pricing& pricing);

}  // namespace onnxfuse::cost

#include "plan/cost.hpp"

#include <algorithm>

namespace onnxfuse {

int tensor_flops_per_clock(const Device& device) {
  switch (device.capability) {
    case 80:
    case 87:
      return 2048;
    case 90:
      return 4096;
    case 100:
    case 103:
      return 8192;
    default:  // GeForce cards halve their rate with float32 sums
      return device.name.find("GeForce") == std::string::npos ? 1024 : 512;
  }
}

namespace cost {
namespace {

const Model rates{"device"};
// Shares of the peak that are reached under load.
const Term kClockShare = rates("clock_share", 0.88636);
const Term kBandwidthShare = rates("bandwidth_share", 0.716);
// For each multiprocessor and peak clock.
const Term kL2Bytes = rates("l2_bytes_per_clock", 17.218);
// How much of L2 holds what a layer needs.
const Term kL2Share = rates("l2_share", 0.5);
// Hopper's own kernels load their weights while the layer ahead still runs, so inside a network
// they beat a portable kernel that is as fast alone.
const Term kStandIn = rates("stand_in", 1.5);

// Of kernels that only move memory: microseconds to start, and factors on their traffic.
const Model passes{"pass"};
const Term kPoolStart = passes("pool_start", 1.8);
const Term kPoolTraffic = passes("pool_traffic", 1);
const Term kPreparationStart = passes("preparation_start", 1.8);
const Term kPreparationTraffic = passes("preparation_traffic", 1);
const Term kStatisticsStart = passes("statistics_start", 2.4);
const Term kStatisticsTraffic = passes("statistics_traffic", 1);
const Term kFinishStart = passes("finish_start", 1.5);
const Term kStoreStart = passes("store_start", 1.8);
const Term kStoreTraffic = passes("store_traffic", 1.2);
const Term kUpdateStart = passes("update_start", 1.9);
const Term kUpdateTraffic = passes("update_traffic", 1);
// Clocks for each entry of partial sums that one multiprocessor joins.
const Term kFinishEntry = passes("finish_entry", 0.4);

double traffic(double bytes, const Pricing& pricing) {
  const Device& device = pricing.device;
  const double cached = std::min(bytes, device.l2_bytes * pricing[kL2Share]), rest = bytes - cached;
  const double bandwidth = device.memory_bytes_per_microsecond * pricing[kBandwidthShare];
  return l2_traffic(cached, pricing) + std::max(rest / bandwidth, l2_traffic(rest, pricing));
}

}  // namespace

double stand_in(const Pricing& pricing) {
  return pricing.family == Family::kSm90 ? pricing[kStandIn] : 1;
}

double from_clocks(double clocks, const Pricing& pricing) {
  return clocks / (pricing.device.clocks_per_microsecond * pricing[kClockShare]);
}

double l2_traffic(double bytes, const Pricing& pricing) {
  const Device& device = pricing.device;
  return bytes / (pricing[kL2Bytes] * device.multiprocessors * device.clocks_per_microsecond);
}

double memory(const Block& block, const Pricing& pricing) {
  return traffic(block.bytes(), pricing);
}

double pool(const Step& step, const Pricing& pricing) {
  const double bytes = with_pool(step, [](const auto& op) { return op.bytes(); });
  return pricing[kPoolStart] + pricing[kPoolTraffic] * traffic(bytes, pricing);
}

double preparation(const ConvProblem& problem, const Pricing& pricing) {
  const double pixel_bytes =
      1.0 * problem.input_pixels() * size_of(problem.types.input) +
      1.0 * with_prepared_input(problem).input_pixels() * size_of(problem.types.weights);
  return pricing[kPreparationStart] +
         pricing[kPreparationTraffic] * traffic(pixel_bytes * problem.channels, pricing);
}

double finish_norm(int64_t entries, int64_t groups, const Pricing& pricing) {
  const bool twice = entries > kMostFinishEntries;
  const double shared = 1.0 * entries * groups / pricing.device.multiprocessors;
  const double most = std::max<double>(twice ? kFinishRunEntries : entries, shared);
  return (1 + twice) * pricing[kFinishStart] + from_clocks(most * pricing[kFinishEntry], pricing);
}

double statistics(const NormStatistics& norm, const Pricing& pricing) {
  // One launch does it all where a block can quickly read a group, in whole sectors.
  const int64_t pixel_bytes =
      std::max<int64_t>(norm.group_channels * size_of(norm.type), kSectorBytes);
  const bool whole = norm.area * pixel_bytes <= kQuickNormBytes;
  return pricing[kStatisticsStart] + (whole ? 0 : pricing[kFinishStart]) +
         pricing[kStatisticsTraffic] * traffic(norm.bytes(), pricing);
}

double store(const ResultStore& step, const Pricing& pricing) {
  return pricing[kStoreStart] + pricing[kStoreTraffic] * traffic(step.bytes(), pricing);
}

double update(const ConvProblem& problem, const Pricing& pricing) {
  const double bytes =
      2.0 * problem.output_pixels() * problem.filters * size_of(problem.types.weights);
  return pricing[kUpdateStart] + pricing[kUpdateTraffic] * traffic(bytes, pricing);
}

}  // namespace cost
}  // namespace onnxfuse

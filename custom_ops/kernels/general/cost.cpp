// The cost models of the general kernels. See plan/cost.hpp.
#include <algorithm>

#include "kernels/general/direct.hpp"
#include "kernels/general/dot.hpp"
#include "kernels/general/narrow.hpp"
#include "plan/cost.hpp"

namespace onnxfuse {

double narrow::estimate(const Variant& variant, const Schedule& plan, const Block& block,
                        const Pricing& pricing) {
  const ConvProblem& problem = block.layer();
  const Device& device = pricing.device;
  const Params& p = plan.params;
  const bool straddles = problem.groups > 1 && p.pixel_units.value() % 2;
  const double products =
      p.steps * (0.33 + 0.0051 * p.tile_columns) * (variant.type == DataType::kFloat32 ? 1.6 : 1);
  const double epilogue =
      0.114 * p.tile_columns + 0.22 * !p.aligned_output * std::min(p.columns, p.tile_columns);
  const double tile = 307 + variant.rows * (products + epilogue) +
                      (straddles ? 1.06 : 0.64) * plan.slots * p.pixel_units.value();
  const double turns = ceil_div(p.tiles, p.tile_step);
  const double life = turns * tile + 1.04 * p.tile_columns * p.units;
  const double clocks = cost::overlapped(ceil_div(plan.blocks, device.multiprocessors) * life,
                                         0.47 * life + 2420 * turns);
  // Whole sectors in and out suit the GEMM kernels, so there this one must lead clearly.
  const double margin = p.aligned_output && p.pixel_units.value() % 2 == 0 ? 1.35 : 1;
  return 0.8 + margin * cost::overlapped(clocks / cost::kClocksPerMicrosecond,
                                         0.8 * cost::memory(block, pricing));
}

double dot::estimate(const Variant&, const Schedule& plan, const Block& block,
                     const Pricing& pricing) {
  const ConvProblem& problem = block.layer();
  const Device& device = pricing.device;
  const int run = plan.run, lanes = 1 << plan.lane_shift;
  const double loads = ceil_div<int64_t>(problem.channels, lanes * run);
  const double warps = 1.0 * problem.output_pixels() * problem.filters * lanes / 32;
  const double per_sm = std::ceil(warps / 8 / device.multiprocessors) * 8;
  const double clocks = cost::overlapped(per_sm * (94 + loads * (0.86 + 3.3 / lanes + 2.1 * run)),
                                         std::ceil(loads / kAtOnce) * 1530 + loads * run * 0.9);
  return 0.8 + cost::overlapped(clocks / cost::kClocksPerMicrosecond,
                                0.82 * cost::memory(block, pricing));
}

// High enough that every tuned kernel comes first.
double direct::estimate(const Variant&, const Schedule&, const Block& block, const Pricing&) {
  const ConvProblem& problem = block.layer();
  const double outputs = double(problem.output_pixels()) * problem.filters;
  return 50 + (1 + outputs / 1e4) * (problem.group_channels() + 2.0) * problem.taps();
}

}  // namespace onnxfuse

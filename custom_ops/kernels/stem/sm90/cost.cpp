// The cost models of Hopper's stems. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/stem/sm90/image.hpp"
#include "kernels/stem/sm90/stem.hpp"

namespace onnxfuse {

double sm90_image::estimate(const Variant& variant, const Schedule& plan, const Block& block,
                            const Pricing& pricing) {
  const ConvProblem& problem = block.layer();
  const Device& device = pricing.device;
  const double steps = plan.turns * (plan.params.steps + 0.57);
  const double blocks = ceil_div<int>(plan.grid.x * plan.grid.y, device.multiprocessors);
  const double loads = variant.height * variant.slots * size_of(variant.type) / 2.0;
  const double step =
      loads * (problem.channels_first_input ? 4.3 : 4.9) + variant.columns * (6.8 + 0.06 * loads);
  const double clocks = steps * cost::overlapped(blocks * step, 990 + 12.3 * loads);
  return 1.5 + 2e-4 * blocks * loads * variant.columns +
         cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(block, pricing));
}

double sm90_stem::estimate(const Variant& variant, const Schedule& plan, const Block& block,
                           const Pricing& pricing) {
  const Device& device = pricing.device;
  const Params& p = plan.params;
  const double turns = ceil_div<int>(p.tiles, plan.grid.x);
  const double per_sm = ceil_div<int>(plan.grid.x * plan.grid.y, device.multiprocessors) * turns;
  const double tile = p.products * variant.rows * variant.columns / 128.0 +
                      p.planes * p.plane_words * (p.pixel_stride > 4 ? 0.8 : 0.25) +
                      variant.rows * variant.columns / 20.0;
  const double clocks =
      (variant.rows > 128 ? 3.4 : 2.4) * cost::overlapped(per_sm * tile, turns * (tile + 1500)) +
      p.products * variant.columns * 3;
  return 1.2 + cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(block, pricing));
}

}  // namespace onnxfuse

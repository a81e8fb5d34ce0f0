// The cost model of the Ampere implicit-GEMM kernel. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/gemm/sm80/params.hpp"

namespace onnxfuse::sm80 {

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing) {
  const ConvProblem& problem = block.layer();
  const Device& device = pricing.device;
  const Params& p = plan.params;
  const double steps = ceil_div(p.length * size_of(problem.types.weights), kRowBytes);
  const double area = variant.rows * variant.columns;
  const double loads = (variant.rows + variant.columns) * (variant.vectors  ? 1.44
                                                           : p.paired_loads ? 8
                                                                            : 16);
  const double step = cost::overlapped(area / (variant.exact ? 3 : 8.4), loads);
  const double epilogue = area / (p.aligned_output ? 5.5 : 2.5) + 33;
  const double latency = steps * (variant.vectors ? 990 : p.paired_loads ? 1400 : 4100) + 190;
  const double rounds = ceil_div<int64_t>(plan.blocks, device.multiprocessors);
  const double clocks =
      cost::overlapped(rounds * (steps * step + epilogue), std::ceil(rounds / 3) * latency);
  return 2 + cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(block, pricing));
}

}  // namespace onnxfuse::sm80

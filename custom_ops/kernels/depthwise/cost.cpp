// The cost model of the depthwise kernel on the FMA units. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/depthwise/strip.hpp"

namespace onnxfuse::strip {

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing) {
  const ConvProblem& problem = block.layer();
  const Device& device = pricing.device;
  const Params& p = plan.params;
  const int taps = p.axes[2].kernel, classes = p.classes;
  const double windows =
      1.0 * problem.taps() / taps * classes * ceil_div(ceil_div(taps, classes), p.window_taps);
  const double load = 2.6 + (variant.run == 1 ? 18 : variant.shared ? 12 : 2.1);
  const double strip = problem.taps() * (variant.pixels * variant.run + load) +
                       windows * ((variant.pixels << p.doubles) * load + 120) + 54 * variant.run +
                       130;
  const double threads = 1.0 * p.items * problem.filters / variant.run / device.multiprocessors;
  const double latency =
      windows * (93 + 530 * variant.pixels / kLongStrip) + 1.9 * strip + 17 * problem.taps();
  const double clocks = cost::overlapped(threads * strip / 82, latency);
  return 1.8 + cost::overlapped(clocks / cost::kClocksPerMicrosecond,
                                (1 + 0.03 * p.classes) * cost::memory(block, pricing));
}

}  // namespace onnxfuse::strip

// The cost model of the depthwise kernel on the FMA units. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/depthwise/strip.hpp"

namespace onnxfuse::strip {
namespace {

using namespace cost;

const Model model{"strip"};

// One thread's instructions besides its products: for each kind of load, each window, each channel
// and each strip.
const Term kVectorLoad = model("vector_load", 4.7);
const Term kSharedLoad = model("shared_load", 14.6);
const Term kScalarLoad = model("scalar_load", 20.6);
const Term kWindow = model("window", 120);
const Term kChannel = model("channel", 54);
const Term kStrip = model("strip", 130);
// Those that a multiprocessor issues in a clock.
const Term kIssueRate = model("issue_rate", 82);
// The clocks that a thread waits: for each window, each of its pixels, each instruction, each tap.
const Term kWindowLatency = model("window_latency", 93);
const Term kPixelLatency = model("pixel_latency", 530.0 / kLongStrip);
const Term kInstructionLatency = model("instruction_latency", 1.9);
const Term kTapLatency = model("tap_latency", 17);
// Microseconds, and factors on the time to move each operand once.
const Term kStart = model("start", 1.8);
const Term kMemory = model("memory", 1);
const Term kClassMemory = model("class_memory", 0.03);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const ConvProblem& problem = block.layer();
  const Params& p = plan.params;
  const int taps = p.axes[2].kernel, classes = p.classes;
  const double windows =
      1.0 * problem.taps() / taps * classes * ceil_div(ceil_div(taps, classes), p.window_taps);
  const double load = price[variant.run == 1 ? kScalarLoad
                            : variant.shared ? kSharedLoad
                                             : kVectorLoad];
  const double strip = problem.taps() * (variant.pixels * variant.run + load) +
                       windows * ((variant.pixels << p.doubles) * load + price[kWindow]) +
                       price[kChannel] * variant.run + price[kStrip];
  const double threads =
      1.0 * p.items * problem.filters / variant.run / price.device.multiprocessors;
  const double latency = windows * (price[kWindowLatency] + price[kPixelLatency] * variant.pixels) +
                         price[kInstructionLatency] * strip + price[kTapLatency] * problem.taps();
  const double clocks = overlapped(threads * strip / price[kIssueRate], latency);
  return price[kStart] +
         overlapped(from_clocks(clocks, price),
                    (price[kMemory] + price[kClassMemory] * classes) * memory(block, price));
}

}  // namespace onnxfuse::strip

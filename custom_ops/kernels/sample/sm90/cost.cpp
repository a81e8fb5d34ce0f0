// The cost model of the kernel for whole samples. See plan/cost.hpp.
#include "plan/cost.hpp"

#include "kernels/sample/sm90/schedule.hpp"
#include "plan/clusters.hpp"

namespace onnxfuse::sm90_sample {
namespace {

using namespace cost;

const Model model{"sm90_sample"};

// A warpgroup's clocks for each pixel of the expansion: once, and for each product.
const Term kPixel = model("pixel", 1.5);
const Term kPixelProduct = model("pixel_product", 0.5);
// Its clocks for each row of the filter's tiles: once, and for each tap.
const Term kRow = model("row", 20);
const Term kTap = model("tap", 6);
// What an activation adds to a pixel of the first, or to a sixteenth of a row of the second.
const Term kCurved = model("curved", 1.5);
// The warpgroups whose time a block takes on top of its own, since few do not fill it.
const Term kIdleGroups = model("idle_groups", 0.5);
// Clocks for one of the projection's products with a group, for each run that a block sends, and
// for each byte that it loads.
const Term kProjectedGroup = model("projected_group", 70);
const Term kSentRun = model("sent_run", 20);
const Term kLoadByte = model("load_byte", 0.01);
// The gate's clocks: once, and for each weight of a block.
const Term kGate = model("gate", 2000);
const Term kGateWeight = model("gate_weight", 0.03);
// Microseconds: once, for each round of clusters, and for each block of a cluster.
const Term kStart = model("start", 1.5);
const Term kRound = model("round", 2.5);
const Term kMember = model("member", 0.1);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const auto curve = [&](int step) {
    return price[kCurved] * !block.steps[step].layer.epilogue.first.is_clamp();
  };
  const int pixels = round_up(p.area, pixels_at_once(variant.stride, variant.rows));
  const int rows =
      ceil_div(int(block.layer().axes[1].output), variant.rows << p.filter.stacked) * variant.rows;
  const double wide =
      pixels * (price[kPixel] + price[kPixelProduct] * p.products + curve(0)) +
      rows * (price[kRow] + price[kTap] * variant.size * variant.size * std::sqrt(variant.stride) +
              16 * curve(1));
  const int groups = plan.block_groups, products = p.row_blocks.value() * p.filter_groups;
  const double clocks =
      (groups + price[kIdleGroups]) * wide + price[kProjectedGroup] * groups * products +
      price[kSentRun] * p.filter_groups * p.output_area / 8 +
      price[kLoadByte] * p.chunks * kRowBytes * (p.area + groups * kGroup) +
      (p.gate.hidden ? price[kGate] + price[kGateWeight] * 2 * groups * kGroup * p.gate.hidden : 0);
  const int at_once = clusters_at_once(variant.split, price.device);
  return price[kStart] + price[kMember] * variant.split +
         ceil_div(p.filter.batch, at_once) * (price[kRound] + from_clocks(clocks, price));
}

}  // namespace onnxfuse::sm90_sample

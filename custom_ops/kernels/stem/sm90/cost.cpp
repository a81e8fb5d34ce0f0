// The cost models of Hopper's stems. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/stem/sm90/image.hpp"
#include "kernels/stem/sm90/stem.hpp"

namespace onnxfuse::sm90_image {
namespace {

using namespace cost;

const Model model{"sm90_image"};

// The steps that starting a band is worth.
const Term kBandSteps = model("band_steps", 0.57);
// One step of a block, in clocks for each load, each filter, and each pair of the two.
const Term kPlanarLoad = model("planar_load", 4.3);
const Term kInterleavedLoad = model("interleaved_load", 4.9);
const Term kColumn = model("column", 6.8);
const Term kProduct = model("product", 0.06);
// The clocks that a step waits, once and for each load.
const Term kStepLatency = model("step_latency", 990);
const Term kLoadLatency = model("load_latency", 12.3);
// Microseconds: once, and for each weight that a block loads.
const Term kStart = model("start", 1.5);
const Term kWeight = model("weight", 2e-4);
// A factor on the time to move each operand once.
const Term kMemory = model("memory", 1);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const double steps = plan.turns * (plan.params.steps + price[kBandSteps]);
  const double blocks = ceil_div<int>(plan.grid.x * plan.grid.y, price.device.multiprocessors);
  const double loads =
      1.0 * variant.height * variant.slots * size_of(variant.type) / sizeof(__half);
  const double step =
      loads * price[block.layer().channels_first_input ? kPlanarLoad : kInterleavedLoad] +
      variant.columns * (price[kColumn] + price[kProduct] * loads);
  const double clocks =
      steps * overlapped(blocks * step, price[kStepLatency] + price[kLoadLatency] * loads);
  return price[kStart] + price[kWeight] * blocks * loads * variant.columns +
         overlapped(from_clocks(clocks, price), price[kMemory] * memory(block, price));
}

}  // namespace onnxfuse::sm90_image

namespace onnxfuse::sm90_stem {
namespace {

using namespace cost;

// The most channels of a narrow pixel, and the most rows of a short tile.
constexpr int kNarrowPixel = 4, kShortTileRows = 128;

const Model model{"sm90_stem"};

// One tile: a factor on the tensor cores' time, and clocks for each input word and each sum.
const Term kTensorShare = model("tensor_share", 2.4);
const Term kNarrowWord = model("narrow_word", 0.6);
const Term kWideWord = model("wide_word", 1.92);
const Term kSum = model("sum", 0.12);
// The clocks that a tile waits, a factor on a tall tile's, and clocks for each product's filter.
const Term kTileLatency = model("tile_latency", 3600);
const Term kTallTile = model("tall_tile", 1.417);
const Term kWeight = model("weight", 3);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 1.2);
const Term kMemory = model("memory", 1);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const double turns = ceil_div<int>(p.tiles, plan.grid.x), area = variant.rows * variant.columns;
  const double per_sm =
      ceil_div<int>(plan.grid.x * plan.grid.y, price.device.multiprocessors) * turns;
  const double tile =
      price[kTensorShare] * tensor_clocks(area, p.products * kProductBytes, price) +
      p.planes * p.plane_words * price[p.pixel_stride > kNarrowPixel ? kWideWord : kNarrowWord] +
      price[kSum] * area;
  const double clocks = (variant.rows > kShortTileRows ? price[kTallTile] : 1) *
                            overlapped(per_sm * tile, turns * (tile + price[kTileLatency])) +
                        price[kWeight] * p.products * variant.columns;
  return price[kStart] +
         overlapped(from_clocks(clocks, price), price[kMemory] * memory(block, price));
}

}  // namespace onnxfuse::sm90_stem

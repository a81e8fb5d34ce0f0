// The cost models of the stems. See plan/cost.hpp.
#include "plan/cost.hpp"

#include <algorithm>

#include "kernels/stem/image.hpp"
#include "kernels/stem/stem.hpp"

namespace onnxfuse::image {
namespace {

using namespace cost;

struct Terms {
  // The steps that starting a band is worth.
  Term band_steps;
  // One step of a block, in clocks for each load, each filter, and each pair of the two.
  Term planar_load, interleaved_load, column, product;
  // The clocks that a step waits, once and for each load.
  Term step_latency, load_latency;
  // Microseconds: once, and for each weight that a block loads.
  Term start, weight;
  // A factor on the time to move each operand once.
  Term memory;
};

Terms declare(Model model, double product, double step_latency, double start) {
  return {model("band_steps", 0.57),      model("planar_load", 4.3),
          model("interleaved_load", 4.9), model("column", 6.8),
          model("product", product),      model("step_latency", step_latency),
          model("load_latency", 12.3),    model("start", start),
          model("weight", 2e-4),          model("memory", 1)};
}

const Terms kHopper = declare({"sm90_image"}, 0.06, 990, 1.5);
const Terms kPortable = declare({"sm80_image"}, 0.1, 1400, 1.9);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Terms& terms = variant.family == Family::kSm90 ? kHopper : kPortable;
  const double steps = plan.turns * (plan.params.steps + price[terms.band_steps]);
  const double blocks = ceil_div<int>(plan.grid.x * plan.grid.y, price.device.multiprocessors);
  const double loads =
      1.0 * variant.height * variant.slots * size_of(variant.type) / sizeof(__half);
  // A block's step multiplies 64 pixels by 8 bytes for each load. Slow tensor cores set its pace.
  const double step =
      std::max(loads * price[block.layer().channels_first_input ? terms.planar_load
                                                                : terms.interleaved_load] +
                   variant.columns * (price[terms.column] + price[terms.product] * loads),
               tensor_clocks(64 * variant.columns, 8 * loads, price));
  const double clocks = steps * overlapped(blocks * step, price[terms.step_latency] +
                                                              price[terms.load_latency] * loads);
  return price[terms.start] + price[terms.weight] * blocks * loads * variant.columns +
         overlapped(from_clocks(clocks, price), price[terms.memory] * memory(block, price));
}

}  // namespace onnxfuse::image

namespace onnxfuse::stem {
namespace {

using namespace cost;

// The most channels of a narrow pixel, and the most rows of a short tile.
constexpr int kNarrowPixel = 4, kShortTileRows = 128;

struct Terms {
  // One tile: a factor on the tensor cores' time, and clocks for each input word and each sum.
  Term tensor_share, narrow_word, wide_word, sum;
  // The clocks that a tile waits, a factor on a tall tile's, and clocks for each product's filter.
  Term tile_latency, tall_tile, weight;
  // Microseconds, and a factor on the time to move each operand once.
  Term start, memory;
};

Terms declare(Model model, double tensor_share, double tile_latency, double start) {
  return {model("tensor_share", tensor_share),
          model("narrow_word", 0.6),
          model("wide_word", 1.92),
          model("sum", 0.12),
          model("tile_latency", tile_latency),
          model("tall_tile", 1.417),
          model("weight", 3),
          model("start", start),
          model("memory", 1)};
}

const Terms kHopper = declare({"sm90_stem"}, 2.4, 3600, 1.2);
const Terms kPortable = declare({"sm80_stem"}, 3.2, 4000, 1.6);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Terms& terms = variant.family == Family::kSm90 ? kHopper : kPortable;
  const Params& p = plan.params;
  const double turns = ceil_div<int>(p.tiles, plan.grid.x), area = variant.rows * variant.columns;
  const double per_sm =
      ceil_div<int>(plan.grid.x * plan.grid.y, price.device.multiprocessors) * turns;
  const double tile =
      price[terms.tensor_share] * tensor_clocks(area, p.products * kProductBytes, price) +
      p.planes * p.plane_words *
          price[p.pixel_stride > kNarrowPixel ? terms.wide_word : terms.narrow_word] +
      price[terms.sum] * area;
  const double clocks = (variant.rows > kShortTileRows ? price[terms.tall_tile] : 1) *
                            overlapped(per_sm * tile, turns * (tile + price[terms.tile_latency])) +
                        price[terms.weight] * p.products * variant.columns;
  return price[terms.start] +
         overlapped(from_clocks(clocks, price), price[terms.memory] * memory(block, price));
}

}  // namespace onnxfuse::stem

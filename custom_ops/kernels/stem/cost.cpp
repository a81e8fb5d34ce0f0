// The cost models of the stems. See plan/cost.hpp.
#include "plan/cost.hpp"

#include <algorithm>
#include <array>

#include "kernels/stem/image.hpp"
#include "kernels/stem/stem.hpp"
#include "kernels/stem/unfold.hpp"
#include "plan/planner.hpp"

namespace onnxfuse {
namespace {

// The clocks that each sum adds to a stem that gathers a norm's statistics.
const cost::Term kGatheredSum = cost::Model{"stems"}("gathered_sum", 0.04);

// The microseconds that a stem's block takes for its norm, if it has one.
double norm_time(const Block& block, int parts, const Pricing& price) {
  if (!block.makes_norm()) return 0;
  const ConvProblem& problem = block.layer();
  const int64_t width = statistics_of(block.steps.back()).group_channels;
  const double sums =
      1.0 * problem.output_pixels() * problem.filters / price.device.multiprocessors;
  return cost::from_clocks(price[kGatheredSum] * sums, price) +
         cost::finish_norm(parts * width, problem.batch * problem.filters / width, price);
}

}  // namespace
}  // namespace onnxfuse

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

Terms declare(Model model, const std::array<double, 10>& starts) {
  const double* start = starts.data();
  const auto next = [&](const char* name) { return model(name, *start++); };
  return {next("band_steps"), next("planar_load"),  next("interleaved_load"), next("column"),
          next("product"),    next("step_latency"), next("load_latency"),     next("start"),
          next("weight"),     next("memory")};
}

const Terms kHopper = declare({"sm90_image"}, {0.57, 4.3, 4.9, 6.8, 0.06, 990, 12.3, 1.5, 2e-4, 1});
const Terms kPortable =
    declare({"sm80_image"}, {0.9, 1.75, 2, 6.3, 0.19, 560, 9.5, 2.3, 7.5e-4, 0.9});
// On Hopper, a kernel on mma.sync is priced as its twin on wgmma, times this.
const Term kWithoutWgmma = Model{"sm90_image"}("without_wgmma", 1.4);

// Of sm90/pooled.cuh: the clocks of a step besides its products, those that it waits, the steps
// that starting a band is worth, and microseconds.
const Model pooled_model{"sm90_pooled"};
const Term kStepWork = pooled_model("step_work", 380);
const Term kStepLatency = pooled_model("step_latency", 700);
const Term kBandSteps = pooled_model("band_steps", 0.5);
const Term kPooledStart = pooled_model("start", 6);

double pooled_time(const Variant& variant, const Schedule& plan, const Block& block,
                   const Pricing& price) {
  const double blocks = ceil_div<int>(plan.grid.x * plan.grid.y, price.device.multiprocessors);
  const double products =
      tensor_clocks(variant.columns * variant.strip, 2 * variant.height * kProductBytes, price);
  const double step =
      std::max(blocks * (products + price[kStepWork]), products + price[kStepLatency]);
  const double clocks = plan.turns * (plan.params.steps + price[kBandSteps]) * step;
  return price[kPooledStart] + std::max(from_clocks(clocks, price), memory(block, price));
}

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  if (variant.strip) return pooled_time(variant, plan, block, price);
  const Terms& terms = price.family == Family::kSm90 ? kHopper : kPortable;
  const double factor = variant.family == price.family ? 1 : price[kWithoutWgmma];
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
  return norm_time(block, plan.parts, price) +
         factor *
             (price[terms.start] + price[terms.weight] * blocks * loads * variant.columns +
              overlapped(from_clocks(clocks, price), price[terms.memory] * memory(block, price)));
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

Terms declare(Model model, const std::array<double, 9>& starts) {
  const double* start = starts.data();
  const auto next = [&](const char* name) { return model(name, *start++); };
  return {next("tensor_share"), next("narrow_word"),  next("wide_word"),
          next("sum"),          next("tile_latency"), next("tall_tile"),
          next("weight"),       next("start"),        next("memory")};
}

const Terms kHopper = declare({"sm90_stem"}, {2.4, 0.6, 1.92, 0.12, 3600, 1.417, 3, 1.2, 1});
const Terms kPortable = declare({"sm80_stem"}, {3, 0.45, 2.8, 0.13, 3800, 1.417, 16, 1.4, 1});
// On Hopper, a kernel on mma.sync is priced as its twin on wgmma, times this.
const Term kWithoutWgmma = Model{"sm90_stem"}("without_wgmma", 1.4);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Terms& terms = price.family == Family::kSm90 ? kHopper : kPortable;
  const double factor = variant.family == price.family ? 1 : price[kWithoutWgmma];
  const Params& p = plan.params;
  const double turns = ceil_div<int>(p.tiles, plan.grid.x), area = variant.rows * variant.columns;
  const double per_sm =
      ceil_div<int>(plan.grid.x * plan.grid.y * plan.grid.z, price.device.multiprocessors) * turns;
  const double tile =
      price[terms.tensor_share] * tensor_clocks(area, p.products * kProductBytes, price) +
      p.planes * p.plane_words *
          price[p.source.pixel_stride > kNarrowPixel ? terms.wide_word : terms.narrow_word] +
      price[terms.sum] * area;
  const double clocks = (variant.rows > kShortTileRows ? price[terms.tall_tile] : 1) *
                            overlapped(per_sm * tile, turns * (tile + price[terms.tile_latency])) +
                        price[terms.weight] * p.products * variant.columns;
  return norm_time(block, plan.parts, price) +
         factor * (price[terms.start] + overlapped(from_clocks(clocks, price),
                                                   price[terms.memory] * memory(block, price)));
}

}  // namespace onnxfuse::stem

namespace onnxfuse::unfold {
namespace {

using namespace cost;

const Model model{"unfold"};

// Clocks for each element of the matrix.
const Term kElement = model("element", 0.3);
// Microseconds, and a factor on the time to read the input and write the matrix.
const Term kStart = model("start", 2.5);
const Term kMemory = model("memory", 1);

}  // namespace

double estimate(const Variant&, const Schedule& plan, const Block& block, const Pricing& price) {
  const ConvProblem& problem = block.layer();
  const double written = plan.matrix_bytes + plan.weight_bytes;
  const double clocks =
      price[kElement] * written / size_of(problem.types.weights) / price.device.multiprocessors;
  const double bytes = written + extent_of(problem, Operand::kX).bytes();
  return price[kStart] +
         overlapped(from_clocks(clocks, price), price[kMemory] * l2_traffic(bytes, price)) +
         rank_candidates(Block(plan.product), price).front().microseconds;
}

}  // namespace onnxfuse::unfold

// The cost models of the general kernels. See plan/cost.hpp.
#include <algorithm>

#include "kernels/general/cost.hpp"
#include "kernels/general/direct.hpp"
#include "kernels/general/dot.hpp"
#include "kernels/general/head.hpp"
#include "kernels/general/narrow.hpp"

namespace onnxfuse::cost {

static const Term kExposedStart = Model{"general"}("exposed_start", 1);

double exposed_start(const Pricing& pricing) {
  return abilities_of(pricing.family).has(Ability::kDependentLaunch) ? 0 : pricing[kExposedStart];
}

}  // namespace onnxfuse::cost

namespace onnxfuse::narrow {
namespace {

using namespace cost;

const Model model{"narrow"};

// One row of a tile, in clocks for each step and each column, and a factor on TF32's products.
const Term kRowStep = model("row_step", 0.33);
const Term kColumnStep = model("column_step", 0.0051);
const Term kTf32 = model("tf32", 1.6);
const Term kColumnStore = model("column_store", 0.114);
const Term kScalarStore = model("scalar_store", 0.22);
// Clocks for each tile, and for each 16 bytes of the input and of the weights.
const Term kTile = model("tile", 307);
const Term kInputUnit = model("input_unit", 0.64);
const Term kStraddlingUnit = model("straddling_unit", 1.06);
const Term kWeightUnit = model("weight_unit", 1.04);
// A block alone: a factor on its clocks, and the clocks that each tile waits.
const Term kChainShare = model("chain_share", 0.47);
const Term kTileLatency = model("tile_latency", 2420);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 0.8);
const Term kMemory = model("memory", 0.8);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const bool straddles = block.layer().groups > 1 && p.pixel_units.value() % 2;
  const double products =
      p.steps * overlapped((price[kRowStep] + price[kColumnStep] * p.tile_columns) *
                               (variant.type == DataType::kFloat32 ? price[kTf32] : 1),
                           tensor_clocks(p.tile_columns, kProductBytes, price));
  const double epilogue =
      price[kColumnStore] * p.tile_columns +
      price[kScalarStore] * !p.aligned_output * std::min(p.columns, p.tile_columns);
  const double tile =
      price[kTile] + variant.rows * (products + epilogue) +
      price[straddles ? kStraddlingUnit : kInputUnit] * plan.slots * p.pixel_units.value();
  const double turns = ceil_div(p.tiles, p.tile_step);
  const double life = turns * tile + price[kWeightUnit] * p.tile_columns * p.units;
  const double clocks = overlapped(ceil_div(plan.blocks, price.device.multiprocessors) * life,
                                   price[kChainShare] * life + price[kTileLatency] * turns);
  return price[kStart] + exposed_start(price) +
         overlapped(from_clocks(clocks, price), price[kMemory] * memory(block, price));
}

}  // namespace onnxfuse::narrow

namespace onnxfuse::head {
namespace {

using namespace cost;

const Model model{"head"};

// A factor on the tensor cores' time.
const Term kTensorShare = model("tensor_share", 1.6);
// Clocks for each chunk of a pixel: to load it, and for a prologue that clamps or does more.
const Term kChunk = model("chunk", 0.7);
const Term kPrologueChunk = model("prologue_chunk", 1.5);
const Term kSmoothChunk = model("smooth_chunk", 2.5);
// Clocks for each position of a tile, each staged sum, and each four filters of an output.
const Term kPosition = model("position", 0.5);
const Term kSum = model("sum", 0.08);
const Term kScatteredSector = model("scattered_sector", 2.3);  // of a channels-last output
const Term kOutput = model("output", 1.2);
const Term kTransposedOutput = model("transposed_output", 1.4);  // on top, to find its taps
// The clocks that a block waits for each tile, each step and each slide, and for 16 bytes of
// weights.
const Term kTileLatency = model("tile_latency", 2000);
const Term kStepLatency = model("step_latency", 700);
const Term kSlideLatency = model("slide_latency", 300);
const Term kWeightUnit = model("weight_unit", 0.8);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 1.2);
const Term kMemory = model("memory", 0.8);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const double steps = p.depth_taps * p.chunks.value(), slides = p.slides.value();
  const double pixels = variant.warps * strips_for(variant.columns) * kStripPixels;
  const bool smooth =
      !p.input_activation.is_clamp() && p.input_activation.kind != ActivationKind::kLeakyRelu;
  const double chunk = price[kChunk] + block.layer().prologue.any() * price[kPrologueChunk] +
                       smooth * price[kSmoothChunk];
  const double step = overlapped(
      p.positions * chunk,
      price[kTensorShare] * tensor_clocks(pixels * variant.columns, slides * kChunkBytes, price));
  // Neighbouring lanes store one element each, a pixel apart.
  const double sectors =
      std::min(1.0, 1.0 * p.strides[2] * size_of(block.layer().types.output) / kSectorBytes);
  const double tile =
      price[kScatteredSector] * sectors * p.y.outputs.value() * p.x.outputs.value() *
          p.block_filters.value() +
      steps * step + price[kPosition] * p.positions +
      price[kSum] * pixels * p.y.taps.value() * p.x.taps.value() * p.block_filters.value() +
      (price[kOutput] + p.transposed * price[kTransposedOutput]) * p.y.outputs.value() *
          p.x.outputs.value() * ceil_div(p.block_filters.value(), 4);
  const double wait =
      price[kTileLatency] + steps * (price[kStepLatency] + slides * price[kSlideLatency]);
  const double clocks =
      overlapped(
          ceil_div<int64_t>(int64_t{p.tiles} * plan.grid.y, price.device.multiprocessors) * tile,
          ceil_div<int>(p.tiles, plan.grid.x) * (tile + wait)) +
      price[kWeightUnit] * steps * slides * variant.columns * kChunkBytes / 16;
  return price[kStart] + exposed_start(price) +
         overlapped(from_clocks(clocks, price), price[kMemory] * memory(block, price));
}

}  // namespace onnxfuse::head

namespace onnxfuse::dot {
namespace {

using namespace cost;

constexpr int kBlockWarps = kThreads / kWarpThreads;

const Model model{"dot"};

// One warp, in clocks: once, and for each load, each output's share of one, and each element.
const Term kWarp = model("warp", 94);
const Term kLoad = model("load", 0.86);
const Term kScatteredLoad = model("scattered_load", 3.3);
const Term kElement = model("element", 2.1);
// The clocks that a warp waits, for each batch of loads and for each element.
const Term kLoadLatency = model("load_latency", 1530);
const Term kElementLatency = model("element_latency", 0.9);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 0.8);
const Term kMemory = model("memory", 0.82);

}  // namespace

double estimate(const Variant&, const Schedule& plan, const Block& block, const Pricing& price) {
  const ConvProblem& problem = block.layer();
  const int run = plan.run, lanes = 1 << plan.lane_shift;
  const double loads = ceil_div<int64_t>(problem.channels, lanes * run);
  const double warps = 1.0 * problem.output_pixels() * problem.filters * lanes / kWarpThreads;
  const double per_sm = std::ceil(warps / kBlockWarps / price.device.multiprocessors) * kBlockWarps;
  const double load = price[kLoad] + price[kScatteredLoad] / lanes + price[kElement] * run;
  const double clocks = overlapped(
      per_sm * (price[kWarp] + loads * load),
      std::ceil(loads / kAtOnce) * price[kLoadLatency] + loads * run * price[kElementLatency]);
  return price[kStart] + exposed_start(price) +
         overlapped(from_clocks(clocks, price), price[kMemory] * memory(block, price));
}

}  // namespace onnxfuse::dot

namespace onnxfuse::direct {

// This is no fit: it only has to be high enough that every tuned kernel comes first.
double estimate(const Variant&, const Schedule&, const Block& block, const Pricing&) {
  constexpr double kStart = 50, kOutputsAtOnce = 1e4, kProductsForATap = 2;
  const ConvProblem& problem = block.layer();
  const double outputs = double(problem.output_pixels()) * problem.filters;
  return kStart + (1 + outputs / kOutputsAtOnce) * (problem.group_channels() + kProductsForATap) *
                      problem.taps();
}

}  // namespace onnxfuse::direct

// The cost model of the mobile block's kernel. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/depthwise/mobile/schedule.hpp"

namespace onnxfuse::mobile {
namespace {

using namespace cost;

constexpr double kSchedulers = 4;  // of a multiprocessor

const Model model{"mobile"};

// A warp's clocks for a chunk: once, for each line of the input, and for a line's products.
const Term kChunkStart = model("chunk", 335);
const Term kLine = model("line", 16.7);
const Term kLineProduct = model("line_product", 7.71);
// What a line adds that comes straight from memory.
const Term kUnexpandedLine = model("unexpanded_line", 1.35);
// Its clocks for each tap of a row, and for what an activation adds to a line or a row.
const Term kTap = model("tap", 6.82);
const Term kCurved = model("curved", 13.2);
const Term kSilu = model("silu", 25.6);
// Its clocks for a job: once, for each row and its residual, and for a row's products with a chunk.
const Term kJob = model("job", 27.5);
const Term kJobRow = model("job_row", 29.9);
const Term kResidualRow = model("residual_row", 108);
const Term kJobProduct = model("job_product", 21.8);
// Its clocks for each tile, and for each copy of 16 bytes to a lane.
const Term kTile = model("tile", 39.8);
const Term kCopy = model("copy", 58.1);
// Factors on a chunk's and a job's clocks, for a warp that runs alone.
const Term kLoneChunk = model("lone_chunk", 0.566);
const Term kLoneJob = model("lone_job", 0.131);
// The clocks of such a warp for each copy.
const Term kLoneCopy = model("lone_copy", 72.6);
// The clocks that a tile waits: once, more with only one stage, and for each product in turn.
const Term kTileLatency = model("tile_latency", 199);
const Term kLoadLatency = model("load_latency", 6.96);
const Term kProductLatency = model("product_latency", 1.21);
// Factors on a block's wait and on the resident blocks' work, for what does not overlap.
const Term kExposedWork = model("exposed_work", 0.102);
const Term kExposed = model("exposed", 2.65);
// In a cluster: once, for each block, and for each warp's runs.
const Term kExchange = model("exchange", 51.3);
const Term kExchangeBlock = model("exchange_block", 25.7);
const Term kExchangeRuns = model("exchange_runs", 2.9);
// Microseconds to start: once, more where the next kernel finds no room
// beside this one, and more again without dependent launch.
const Term kStart = model("start", 2.04);
const Term kSerialStart = model("serial_start", 2.03);
const Term kCrowding = model("crowding", 0.32);
// A factor for a block without an expansion, whose parts are at their best on Hopper.
const Term kUnexpanded = model("unexpanded", 1.15);
// Factors on the time to move each operand once, and on those of the inputs' and the weights'
// copies from L2. The weights come early if there is room.
const Term kMemory = model("memory", 0.453);
const Term kInputs = model("inputs", 0.497);
const Term kWeights = model("weights", 0.0187);
const Term kEarlyWeights = model("early_weights", 0.0325);

double curve_clocks(const Step& step, const Pricing& price) {
  const Activation& activation = step.layer.epilogue.first;
  return price[kCurved] * !activation.is_clamp() +
         price[kSilu] * (activation.kind == ActivationKind::kSilu);
}

// The clocks of `count` products of 16 by 8 sums, if a quarter of the tensor cores need longer.
double product_clocks(Term term, double count, const Pricing& price) {
  return std::max(price[term], kSchedulers * tensor_clocks(count * 128, kProductBytes, price));
}

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const int multiprocessors = price.device.multiprocessors;
  const int lines = reach(variant.rows, variant.size, variant.stride) * variant.stride;
  const int chunks = p.slice / kChunk, job_rows = rows_at_once(variant.rows);
  const int jobs = p.groups * ceil_div(variant.rows, job_rows);
  const double expansion =
      p.products * product_clocks(kLineProduct, 2, price) +
      (p.products ? curve_clocks(block.steps.front(), price) : price[kUnexpandedLine]);
  const double row = variant.size * variant.size * product_clocks(kTap, 1, price) +
                     curve_clocks(filter_of(block), price);
  const double chunk = price[kChunkStart] + lines * (price[kLine] + expansion) + variant.rows * row;
  const bool adds = block.layer().epilogue.residual != Residual::kNone;
  const double job = price[kJob] + job_rows * (price[kJobRow] + price[kResidualRow] * adds +
                                               chunks * product_clocks(kJobProduct, 4, price));
  const double copies = 1.0 * p.stage_bytes / (16 * kWarpThreads);
  const double exchange =
      variant.split == 1 ? 0 : price[kExchangeRuns] * 2 * variant.rows * p.groups;
  const double work =
      exchange + (chunks * chunk + jobs * job + plan.warps * price[kTile] + copies * price[kCopy]) /
                     kSchedulers;

  const int chunk_turns = ceil_div(chunks, plan.warps), job_turns = ceil_div(jobs, plan.warps);
  const double chain =
      chunk_turns * (price[kLoneChunk] * chunk + price[kProductLatency] * p.products) +
      price[kLoneCopy] * copies / plan.warps +
      job_turns * (price[kLoneJob] * job + price[kProductLatency] * chunks) + price[kTileLatency] +
      price[kLoadLatency] * (p.stages == 1) +
      (variant.split > 1) * (price[kExchange] + price[kExchangeBlock] * variant.split);
  const int resident = ceil_div(plan.blocks, multiprocessors);
  const int turns = ceil_div(p.strips.tiles, p.tile_step);
  const double clocks = turns * (overlapped(resident * work, chain) + price[kExposed] * chain +
                                 price[kExposedWork] * resident * work);

  const double weights = 1.0 * p.slice * (p.products * 32 + p.groups * kGroup * 2);
  const bool is_serial = price.family != Family::kSm90;
  const bool crowds = is_serial || 2 * resident > plan.resident;
  const double start = price[kStart] + price[kCrowding] * crowds + price[kSerialStart] * is_serial +
                       price[crowds ? kWeights : kEarlyWeights] *
                           l2_traffic(weights * resident * multiprocessors, price);
  const double inputs = l2_traffic(1.0 * turns * resident * multiprocessors * p.stage_bytes, price);
  const double moving = overlapped(from_clocks(clocks, price),
                                   price[kMemory] * memory(block, price), price[kInputs] * inputs);
  return start + moving * (p.products || is_serial ? 1 : price[kUnexpanded]);
}

}  // namespace onnxfuse::mobile

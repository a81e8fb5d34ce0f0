// The cost model of the portable family's tensor-core depthwise kernels. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/depthwise/sm80/schedule.hpp"

namespace onnxfuse::sm80_depthwise {
namespace {

using namespace cost;

const Model model{"sm80_depthwise"};

// One warp's clocks for each row of a tile: once, for each tap, and for what its epilogue adds.
const Term kRow = model("row", 35);
const Term kTap = model("tap", 2.4);
const Term kCurvedRow = model("curved_row", 18);
const Term kGeneralRow = model("general_row", 70);
// Its clocks for each tile, for each load from shared memory, and for each 16 bytes that it copies.
const Term kTile = model("tile", 200);
const Term kLoad = model("load", 2.9);
const Term kCopy = model("copy", 7.5);
// What a copy adds where other blocks read the rest of its line, for each of those blocks.
const Term kNarrowCopy = model("narrow_copy", 4.9);
// An expansion's clocks for each tile, for each load at stride 2, for each pass, and for what a
// pass holds.
const Term kExpandedTile = model("expanded_tile", 29);
const Term kStridedLoad = model("strided_load", 3.1);
const Term kPass = model("pass", 70);
const Term kCurvedPass = model("curved_pass", 36);
const Term kSiluPass = model("silu_pass", 59);
const Term kPassProduct = model("pass_product", 38);
// A factor on the clocks of a warp that runs alone.
const Term kLoneWarp = model("lone_warp", 1.4);
// The clocks that a tile waits: once, and more with only one stage, for each of the kernels.
const Term kTileLatency = model("tile_latency", 1200);
const Term kExpandedLatency = model("expanded_latency", 130);
const Term kLoadLatency = model("load_latency", 570);
// Factors on the time to move each operand once, and on that of all the copies from L2.
const Term kMemory = model("memory", 0.62);
const Term kNarrowSlabs = model("narrow_slabs", 0.12);
const Term kRereads = model("rereads", 0.82);
// Microseconds to start: once, for an expansion, and for each tap of a resident team.
const Term kStart = model("start", 1.6);
const Term kExpansionStart = model("expansion_start", 0.54);
const Term kWeightsStart = model("weights_start", 0.012);
// The gate's microseconds: once, and for each wave of blocks, weight of a block and partial sum.
const Term kGateStart = model("gate_start", 1.9);
const Term kGateWave = model("gate_wave", 1.6);
const Term kGateWeight = model("gate_weight", 2.4e-5);
const Term kGateSum = model("gate_sum", 1.3e-4);

// The clocks of one warp's instructions for one tile.
double warp_clocks(const Variant& variant, const Schedule& plan, const Block& block,
                   const Pricing& price) {
  const Params& p = plan.params;
  const int depth = variant.form == Form::kWide || variant.form == Form::kBytes ? 2 : 1;
  const Epilogue& epilogue = block.layer().epilogue;
  const double taps = variant.size * variant.size * depth;
  // A tap is eight products for each of a row's 16 by 8 sums, on a quarter of the tensor cores.
  const double row = price[kRow] + taps * std::max(price[kTap], 4 * tensor_clocks(128, 16, price)) +
                     price[kCurvedRow] * !epilogue.first.is_clamp() +
                     price[kGeneralRow] * !epilogue.is_common();
  const double copies = 1.0 * p.box_pixels * p.source.chunks.value() / plan.threads;
  const double clocks = price[kTile] + variant.rows * row + price[kCopy] * copies +
                        price[kLoad] * p.box_height * variant.size * depth;
  const int sharers = std::min(p.slabs.value(), ceil_div(kLineBytes, p.row_bytes)) - 1;
  if (variant.form != Form::kExpanded) return clocks + price[kNarrowCopy] * copies * sharers;
  const Activation& activation = expansion_of(block).layer.epilogue.first;
  const double product = std::max(price[kPassProduct],
                                  tensor_clocks(kPassPixels * kTeamChannels, kProductBytes, price));
  const double pass = price[kPass] + product * p.expand.products +
                      price[kCurvedPass] * !activation.is_clamp() +
                      price[kSiluPass] * (activation.kind == ActivationKind::kSilu);
  return clocks + price[kExpandedTile] + ceil_div(p.box_pixels, kPassPixels) * pass +
         price[kStridedLoad] * (variant.stride - 1) * p.box_height * variant.size;
}

double gate_time(const sm80_excite::Params& p, const Pricing& price) {
  const double waves = ceil_div(p.blocks(), price.device.multiprocessors);
  const double weights = 1.0 * (p.slice + p.outputs) * p.depth;
  const double block = price[kGateWave] + price[kGateWeight] * weights +
                       price[kGateSum] * p.slice * p.tiles * p.samples;
  return price[kGateStart] +
         overlapped(waves * block, price[kRereads] * l2_traffic(2 * weights * p.blocks(), price));
}

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const bool expands = variant.form == Form::kExpanded;
  const double turns = ceil_div(p.tiles, p.tile_step);
  const double teams =
      1.0 * ceil_div(plan.blocks, price.device.multiprocessors) * plan.threads / kTeamThreads;
  const double warp = warp_clocks(variant, plan, block, price);
  const bool holds = price.family == Family::kSm75 && holds_next_tile(variant.form, variant.size);
  const double chain = price[kLoneWarp] * warp + price[kTileLatency] +
                       price[expands ? kExpandedLatency : kLoadLatency] * (p.stages == 1 && !holds);
  const double copied = 16.0 * p.tiles * p.slabs.value() * p.box_pixels * p.source.chunks.value();
  const double traffic =
      price[kMemory] + price[kNarrowSlabs] * (p.slabs.value() > 1) * kLineBytes / p.row_bytes;
  const double start = price[kStart] + price[kExpansionStart] * expands +
                       price[kWeightsStart] * teams * variant.size * variant.size;
  return stand_in(price) *
         ((plan.gate ? gate_time(*plan.gate, price) : 0) + start +
          overlapped(from_clocks(turns * overlapped(teams * warp, chain), price),
                     traffic * memory(block, price), price[kRereads] * l2_traffic(copied, price)));
}

}  // namespace onnxfuse::sm80_depthwise

// The cost models of Hopper's depthwise kernels. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/depthwise/sm90/schedule.hpp"
#include "plan/clusters.hpp"
#include "plan/planner.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

using namespace cost;

constexpr double kWarpgroupChannels = 32, kPassPixels = 64;

const Model model{"sm90_depthwise"};

// One warp's clocks for each row of a tile: once, for each tap, and for what its epilogue adds.
const Term kRow = model("row", 15.7);
const Term kTap = model("tap", 2);
const Term kCurvedRow = model("curved_row", 36);
const Term kGeneralRow = model("general_row", 76);
const Term kGateRow = model("gate_row", 4.2);
// Its clocks for each tile, and for each load from shared memory.
const Term kTile = model("tile", 101);
const Term kLoad = model("load", 7.5);
const Term kStridedLoad = model("strided_load", 12);
const Term kExpandedStridedLoad = model("expanded_strided_load", 15);
// An expansion's clocks for each tile, for each pass, and for what a pass holds.
const Term kExpandedTile = model("expanded_tile", 15.5);
const Term kPass = model("pass", 40.5);
const Term kCurvedPass = model("curved_pass", 45);
const Term kSiluPass = model("silu_pass", 27);
const Term kPassProduct = model("pass_product", 26.7);
// Factors on a warp's clocks: for any warp, for one that has channels, and for one alone.
const Term kAnyWarp = model("any_warp", 0.88);
const Term kUsedWarp = model("used_warp", 0.12);
const Term kLoneWarp = model("lone_warp", 2.1);
// Copies, in clocks for each pixel and byte in, and each row out.
const Term kCopyPixel = model("copy_pixel", 1.14);
const Term kCopyByte = model("copy_byte", 0.0167);
const Term kStoredRow = model("stored_row", 58);
// The clocks that a tile waits: once, and for each byte if there is only one stage.
const Term kTileLatency = model("tile_latency", 517);
const Term kExpandedLatency = model("expanded_latency", 517);
const Term kByteLatency = model("byte_latency", 0.0048);
// Factors on the time to move each operand once.
const Term kMemory = model("memory", 0.55);
const Term kExpandedMemory = model("expanded_memory", 0.8);
const Term kNarrowSlabs = model("narrow_slabs", 0.05);
const Term kRereads = model("rereads", 0.2);
// Starting and finishing, in microseconds.
const Term kStart = model("start", 1.54);
const Term kRowStart = model("row_start", 0.04);
const Term kWarpgroupStart = model("warpgroup_start", 0.02);
const Term kExpansionStart = model("expansion_start", 0.57);
const Term kCrowding = model("crowding", 0.29);
const Term kWeightsStart = model("weights_start", 8.6e-4);
// The gate's microseconds: once, for each weight, and for each partial sum.
const Term kGateStart = model("gate_start", 3.6);
const Term kGateWeight = model("gate_weight", 4.8e-6);
const Term kGateSum = model("gate_sum", 1.22e-4);

// These kernels' activities overlap more than overlapped() has it.
template <class... Times> double well_overlapped(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// The clocks of one warp's instructions for one tile.
double warp_clocks(const Variant& variant, const Schedule& plan, const Block& block,
                   const Pricing& price) {
  const Params& p = plan.params;
  const bool expands = variant.form == Form::kExpanded;
  const int depth = variant.form == Form::kWide ? 2 : 1;
  const Epilogue& epilogue = block.layer().epilogue;
  const double row = price[kRow] + price[kTap] * variant.size * variant.size * depth +
                     price[kCurvedRow] * !epilogue.first.is_clamp() +
                     price[kGeneralRow] * !epilogue.is_common() +
                     price[kGateRow] * plan.gate.has_value();
  const double load = price[variant.stride == 1 ? kLoad
                            : expands           ? kExpandedStridedLoad
                                                : kStridedLoad];
  const double clocks =
      price[kTile] + variant.rows * row + load * p.box_height * variant.size * depth;
  if (!expands) return clocks;
  const Activation& activation = expansion_of(block).layer.epilogue.first;
  const double pass = price[kPass] + price[kCurvedPass] * !activation.is_clamp() +
                      price[kSiluPass] * (activation.kind == ActivationKind::kSilu) +
                      price[kPassProduct] * p.expand.products;
  return clocks + price[kExpandedTile] + std::ceil(p.box_pixels / kPassPixels) * pass;
}

double gate_time(const sm90_excite::Params& p, const Pricing& price) {
  return price[kGateStart] + p.channels * (price[kGateWeight] * p.hidden +
                                           price[kGateSum] * p.tiles * std::sqrt(p.batch));
}

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const bool expands = variant.form == Form::kExpanded;
  const double turns = ceil_div(p.tiles, p.tile_step);
  const double resident = ceil_div(plan.blocks, price.device.multiprocessors);
  const double groups = plan.channels / kWarpgroupChannels;
  const double warp = warp_clocks(variant, plan, block, price);
  const double used = double(block.layer().filters) / (p.slabs.value() * plan.channels);
  const double arithmetic = resident * groups * warp * (price[kAnyWarp] + price[kUsedWarp] * used);
  const double copies =
      resident *
      (price[kCopyPixel] * p.box_pixels * (expands ? p.expand.chunks : 1) +
       price[kCopyByte] * p.copy_bytes + price[kStoredRow] * variant.rows * (expands ? groups : 1));
  const double chain = price[kLoneWarp] * warp + price[expands ? kExpandedLatency : kTileLatency] +
                       price[kByteLatency] * p.copy_bytes * (p.stages == 1);
  const double rereads = 1.0 * p.box_height / (variant.rows * variant.stride);
  const double traffic = expands ? price[kExpandedMemory]
                                 : price[kMemory] + price[kRereads] * rereads +
                                       price[kNarrowSlabs] * (p.slabs.value() > 1) / groups;
  // With over half of the shared memory taken, the next kernel cannot start beside it.
  const bool crowds = 2 * plan.shared_bytes * resident > price.device.shared_bytes_per_block;
  const double start = price[kStart] + price[kRowStart] * variant.rows +
                       price[kWarpgroupStart] * groups + price[kExpansionStart] * expands +
                       price[kCrowding] * crowds +
                       price[kWeightsStart] * resident * groups * variant.size * variant.size;
  return (plan.gate ? gate_time(*plan.gate, price) : 0) + start +
         well_overlapped(from_clocks(turns * well_overlapped(arithmetic, copies, chain), price),
                         traffic * memory(block, price));
}

}  // namespace onnxfuse::sm90_depthwise

namespace onnxfuse::sm90_excite {
namespace {

const cost::Model model{"sm90_gate"};

// Microseconds of a round: once, for each batch of a thread's loads, and for each weight of a
// block.
const cost::Term kStart = model("start", 2.2);
const cost::Term kLoads = model("loads", 0.4);
const cost::Term kWeight = model("weight", 3e-5);
// A factor on the time to read the pixels from L2.
const cost::Term kPixels = model("pixels", 1);

}  // namespace

double estimate(const AfterAny&, const Gated& plan, const Block& block, const Pricing& price) {
  const Params& p = plan.gate;
  const int rounds = ceil_div(ceil_div(p.batch, p.samples),
                              cost::clusters_at_once(1 << p.cluster_shift, price.device));
  const double loads = ceil_div(p.tiles, p.phases * tiles_at_once(true));
  const double bytes = extent_of(block.layer(), Operand::kY).bytes();
  const double reading =
      cost::overlapped(price[kLoads] * loads, price[kPixels] * cost::l2_traffic(bytes, price));
  return rank_candidates(Block(block.layer()), price).front().microseconds +
         rounds * (price[kStart] + price[kWeight] * p.slice * p.depth + reading);
}

}  // namespace onnxfuse::sm90_excite

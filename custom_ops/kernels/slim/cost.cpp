// The cost model of the slim 1x1 kernel. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/slim/params.hpp"

namespace onnxfuse::slim {
namespace {

using namespace cost;

const Model model{"slim"};

// A multiprocessor's clocks for each warp's tile: once, for each unit, and for a unit's prologue.
const Term kTile = model("tile", 89.2);
const Term kUnitWork = model("unit", 7.69);
const Term kAffineUnit = model("affine_unit", 44);
// The clocks that a tile waits: once, for each unit, for a team, and for each of its warps.
const Term kTileLatency = model("tile_latency", 37.5);
const Term kUnitLatency = model("unit_latency", 117);
const Term kTeamLatency = model("team_latency", 52.3);
const Term kPartLatency = model("part_latency", 30.6);
// The clocks that a second turn waits for its input, which the first did while the kernel started.
const Term kSecondTurn = model("second_turn", 500);
// Microseconds to start, and clocks for each resident warp's unit of weights.
const Term kStart = model("start", 1.12);
const Term kWeights = model("weights", 25.8);
// The same without dependent launch.
const Term kSerialStart = model("serial_start", 2.25);
const Term kSerialWeights = model("serial_weights", 0.725);
// Factors on the time to move each operand once, and on that of all the loads from L2.
const Term kMemory = model("memory", 1.09);
const Term kRereads = model("rereads", 1.84);

}  // namespace

double estimate(const Instance& instance, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const int team = p.team.value(), turns = ceil_div(p.tiles, p.tile_step);
  const int warps = ceil_div(plan.blocks, price.device.multiprocessors) * p.teams * team;
  const double unit =
      std::max(price[kUnitWork], tensor_clocks(kTilePixels * kGroup, 2 * kUnit, price)) +
      price[kAffineUnit] * instance.affine;
  const double work = warps * (price[kTile] + instance.units * unit);
  const double chain = price[kTileLatency] + price[kUnitLatency] * instance.units +
                       (team > 1) * (price[kTeamLatency] + price[kPartLatency] * team);
  const double loaded = 2.0 * p.tiles * kTilePixels * p.channels * p.groups.value();
  const bool is_serial = price.family != Family::kSm90;
  const double weights = price[is_serial ? kSerialWeights : kWeights] * warps * instance.units;
  return price[is_serial ? kSerialStart : kStart] + from_clocks(weights, price) +
         overlapped(
             from_clocks(turns * overlapped(work, chain) + (turns > 1) * price[kSecondTurn], price),
             price[kMemory] * memory(block, price), price[kRereads] * l2_traffic(loaded, price));
}

}  // namespace onnxfuse::slim

// The cost model of Hopper's kernels for chains. See plan/cost.hpp.
#include "plan/cost.hpp"

#include "kernels/chain/sm90/growth.hpp"

namespace onnxfuse::sm90_chain {
namespace {

using namespace cost;
using chain::kPiece;

constexpr int kWgmmaRows = 64;

const Model model{"sm90_chain"};

// A factor on the tensor cores' time, and the clocks to read 64 rows from shared memory.
const Term kTensorShare = model("tensor_share", 1);
const Term kSharedOperand = model("shared_operand", 8);
// Clocks for each byte from L2, and for each row of an input.
const Term kLoadByte = model("load_byte", 0.015);
const Term kLoadRow = model("load_row", 1);
// Clocks for each of a pixel's sums: of a warpgroup by itself, and of the multiprocessor.
const Term kSum = model("sum", 5);
const Term kBusySum = model("busy_sum", 2.5);
// What an epilogue's parts add, in plain sums.
const chain::SumTerms kSumTerms{model("curved_sum", 0.4), model("residual_sum", 0.4),
                                model("stored_sum", 0.4), model("shortcut_sum", 0.6)};
// The way through one warpgroup, in clocks.
const Term kStepIssue = model("step_issue", 100);
const Term kWeightLatency = model("weight_latency", 900);
const Term kInputLatency = model("input_latency", 800);
const Term kPieceLatency = model("piece_latency", 150);
const Term kResidualLatency = model("residual_latency", 200);
const Term kHeadLatency = model("head_latency", 400);
const Term kTileLatency = model("tile_latency", 400);
// The share of the other warpgroups' products that one waits for.
const Term kWaitShare = model("wait_share", 0.5);
// Microseconds, and factors on the bytes from L2 and on the time to move each operand once.
const Term kStart = model("start", 6.5);
const Term kWarpgroupStart = model("warpgroup_start", 0.1);
const Term kL2 = model("l2", 0.4);
const Term kMemory = model("memory", 0.8);
const Term kFewWarpsMemory = model("few_warps_memory", 0.2);

const Model growth_model{"sm90_growth_chain"};

// Clocks for a step of each layer, by itself and of the multiprocessor's for each pair.
const Term kHeadStep = growth_model("head_step", 110);
const Term kTailStep = growth_model("tail_step", 300);
const Term kBusyHeadStep = growth_model("busy_head_step", 100);
const Term kBusyTailStep = growth_model("busy_tail_step", 200);
const Term kStreamLatency = growth_model("stream_latency", 900);
const Term kHandover = growth_model("handover", 600);
const Term kTailEnd = growth_model("tail_end", 900);
const Term kGrowthLoadByte = growth_model("load_byte", 0.018);
// Microseconds. A grid that fills the GPU leaves no room for the next kernel to start in.
const Term kGrowthStart = growth_model("start", 3.3);
const Term kGrowthCrowding = growth_model("crowding", 1);
const Term kGrowthL2 = growth_model("l2", 0.45);
const Term kGrowthMemory = growth_model("memory", 0.85);

}  // namespace

double growth::estimate(const Variant& variant, const Schedule& plan, const Block& block,
                        const Pricing& price) {
  const auto &head = plan.head, &tail = plan.tail;
  const double width = variant.tail_columns / 128.0;
  const auto waits = [&](int count, int stages) {
    return count > stages ? price[kStreamLatency] * count / stages : 0;
  };
  const auto streamed = [](const sm90::Schedule& layer) {
    return 1.0 * !layer.resident_weights * layer.steps * layer.weight_stage_bytes;
  };
  const double first =
      overlapped(head.steps * price[kHeadStep], waits(head.steps, head.weight_stages),
                 waits(head.copies, head.input_stages)) +
      price[kHandover];
  const double second =
      overlapped(tail.steps * width * price[kTailStep], waits(tail.steps, tail.weight_stages));
  const double loaded = 1.0 * head.copies * head.phases * head.copy_rows * head.row_bytes +
                        streamed(head) + (tail.steps - 1) * tail.input_stage_bytes + streamed(tail);
  const double busy = variant.warpgroups * width *
                      (head.steps * price[kBusyHeadStep] + tail.steps * price[kBusyTailStep]);
  const double end = width * price[kTailEnd];
  const double later = overlapped(first, second + end, busy, loaded * price[kGrowthLoadByte]);
  const double clocks = overlapped(first, second, busy, loaded * price[kGrowthLoadByte]) + end +
                        (ceil_div(head.tiles, head.blocks) - 1) * later;
  return price[kGrowthStart] +
         price[kGrowthCrowding] * onset(head.blocks, price.device.multiprocessors / 2.0) +
         overlapped(from_clocks(clocks, price),
                    price[kGrowthL2] * l2_traffic(loaded * head.tiles, price),
                    price[kGrowthMemory] * memory(block, price));
}

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const chain::Form& form = plan.form;
  const chain::Layers& layers = form.layers;
  const double piece_bytes = kPiece * size_of(variant.type), warpgroups = variant.warpgroups;
  // Each layer's steps, a warpgroup's products in each, and the weights that they read.
  double products = 0, issue = 0, weight_bytes = 0, steps = 0;
  const auto add = [&](int count, int columns, double row_bytes, bool from_shared) {
    const double clocks =
        price[kTensorShare] * tensor_clocks(kWgmmaRows * columns, row_bytes, price) +
        price[kSharedOperand] * from_shared * row_bytes / kProductBytes;
    products += count * clocks, steps += count, weight_bytes += count * columns * row_bytes;
    issue +=
        count * overlapped(clocks * (1 + price[kWaitShare] * (warpgroups - 1)), price[kStepIssue]);
  };
  add(plan.steps, variant.head_columns, plan.row_bytes, true);
  add(form.body_steps(), kPiece, piece_bytes, true);
  add(form.tail_steps(), variant.tail_columns, piece_bytes, false);

  const int far_pieces = layers.held_pieces + layers.far_tail_pieces;
  const double head_rows = 1.0 * plan.copies * plan.phases * plan.copy_rows;
  const double loaded = head_rows * plan.row_bytes + far_pieces * variant.rows() * piece_bytes +
                        !plan.resident_weights * weight_bytes;
  const double loads =
      price[kLoadByte] * loaded + price[kLoadRow] * (head_rows + far_pieces * variant.rows());
  const double waits =
      overlapped(!plan.resident_weights * price[kWeightLatency] * steps / (plan.weight_stages - 1),
                 price[kInputLatency] * (plan.copies + far_pieces) / plan.input_stages);
  const double sums = epilogue_work(form, kSumTerms, price);
  const double way =
      overlapped(issue, waits) + price[kSum] * sums + price[kTileLatency] +
      form.head.has_value() * price[kHeadLatency] +
      layers.body.pieces * (price[kPieceLatency] + layers.body.loads * price[kResidualLatency]);
  const double tile = overlapped(way, warpgroups * (products + price[kBusySum] * sums), loads);
  return price[kStart] + price[kWarpgroupStart] * warpgroups +
         overlapped(from_clocks(ceil_div(plan.tiles, plan.blocks) * tile, price),
                    price[kL2] * l2_traffic(loaded * plan.tiles, price),
                    (price[kMemory] + price[kFewWarpsMemory] / warpgroups) * memory(block, price));
}

}  // namespace onnxfuse::sm90_chain

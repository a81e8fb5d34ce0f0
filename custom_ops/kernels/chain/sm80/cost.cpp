// The cost model of the portable kernel for chains. See plan/cost.hpp.
#include "plan/cost.hpp"

#include "kernels/chain/sm80/schedule.hpp"

namespace onnxfuse::sm80_chain {
namespace {

using namespace cost;
using chain::kPiece;

const Model model{"sm80_chain"};

// A multiprocessor's clocks: for each byte that ldmatrix reads or that comes from L2, for each
// warp's step, and for each sum's epilogue.
const Term kReadByte = model("read_byte", 0.008);
const Term kCopiedByte = model("copied_byte", 0.02);
const Term kStep = model("step", 20);
const Term kSum = model("sum", 0.05);
// What an epilogue's parts add, in plain sums.
const chain::SumTerms kSumTerms{model("curved_sum", 0.4), model("residual_sum", 0.4),
                                model("stored_sum", 0.4), model("shortcut_sum", 1)};
// The clocks of one warp by itself.
const Term kWarpByte = model("warp_byte", 0.02);
const Term kWarpHeadStep = model("warp_head_step", 150);
const Term kWarpStep = model("warp_step", 200);
const Term kWarpSum = model("warp_sum", 0.3);
const Term kCopyLatency = model("copy_latency", 800);
const Term kResidualLatency = model("residual_latency", 300);
const Term kBlockLatency = model("block_latency", 2000);
const Term kHeadLatency = model("head_latency", 1000);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 5.5);
const Term kMemory = model("memory", 0.75);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const chain::Form& form = plan.form;
  const chain::Layers& layers = form.layers;
  const sm80_gemm::Params& head = plan.head.params;
  const double size = size_of(variant.type), row_bytes = variant.of_head().row_bytes;
  const double head_steps = form.head ? head.steps : 0;
  const double steps = form.body_steps() + form.tail_steps() * layers.tail.pieces;
  const double head_weights = variant.head_columns * row_bytes, weights = kPiece * kPiece * size;
  const double all_weights = head_steps * head_weights + steps * weights;
  const double input_rows = variant.halo ? 1.0 * head.copy_rows / head.copy_taps : kRows;
  const double sums = chain::kWarpRows * epilogue_work(form, kSumTerms, price);

  const double work =
      overlapped(tensor_clocks(kRows, all_weights, price) +
                     kWarps * ((head_steps + steps) * price[kStep] + sums * price[kSum]),
                 kWarps * all_weights * price[kReadByte],
                 (all_weights + head_steps * input_rows * row_bytes) * price[kCopiedByte]);
  const auto step = [&](double bytes, Term issue, int stages) {
    return overlapped(bytes * price[kWarpByte] + price[issue], price[kCopyLatency] / stages);
  };
  const double latency = head_steps * step(head_weights, kWarpHeadStep, head.stages) +
                         steps * step(weights, kWarpStep, plan.stages - 1) +
                         sums * price[kWarpSum] +
                         layers.body.loads * layers.body.pieces * price[kResidualLatency] +
                         price[kBlockLatency] + form.head.has_value() * price[kHeadLatency];
  const auto wave = [&](int blocks) { return blocks ? overlapped(blocks * work, latency) : 0; };
  const int share = ceil_div(plan.head.blocks, price.device.multiprocessors);
  const double clocks = share / plan.resident * wave(plan.resident) + wave(share % plan.resident);
  return stand_in(price) * (price[kStart] + overlapped(from_clocks(clocks, price),
                                                       price[kMemory] * memory(block, price)));
}

}  // namespace onnxfuse::sm80_chain

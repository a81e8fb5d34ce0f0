// The cost model of the pipelined implicit-GEMM kernel. See plan/cost.hpp.
#include <algorithm>

#include "kernels/gemm/pipeline/schedule.hpp"
#include "plan/cost.hpp"

namespace onnxfuse::sm80_gemm {
namespace {

using namespace cost;

const Model model{"sm80_pipeline"};

// A multiprocessor's clocks for each byte: of a sum's length, through shared memory, from L2, and
// through the prologue.
const Term kProduct = model("product", 0.000349);
const Term kReadByte = model("read_byte", 0.00583);
const Term kCopiedByte = model("copied_byte", 0.00522);
const Term kTransformedByte = model("transformed_byte", 0.0153);
// For each warp's step, new tap and start on a window, and for each stored sum.
const Term kStep = model("step", 18.8);
const Term kSeek = model("seek", 26.3);
const Term kWindowStart = model("window_start", 25.4);
const Term kStoredSum = model("stored_sum", 0.0653);
// What int8 adds to each sum for a residual, and for a curved activation.
const Term kResidualSum = model("residual_sum", 0.03);
const Term kCurvedSum = model("curved_sum", 0.05);
// What a norm's statistics add for each sum: about five instructions, of which a clock has 128.
const Term kMomentSum = model("moment_sum", 0.04);
// The clocks of a step for one warp by itself: its share of the same work, and the wait for a copy.
const Term kWarpProduct = model("warp_product", 0.00116);
const Term kWarpCopy = model("warp_copy", 0.0202);
const Term kWarpTransform = model("warp_transform", 0.11);
const Term kWarpStep = model("warp_step", 115);
const Term kWarpSeek = model("warp_seek", 184);
const Term kWarpHalo = model("warp_halo", 107);
const Term kCopyLatency = model("copy_latency", 800);
// On Turing: a multiprocessor's clocks for each byte that passes through registers, and a warp's
// for the second barrier of a single stage.
const Term kStagedByte = model("staged_byte", 0.006);
const Term kSingleStage = model("single_stage", 60);
// The clocks before and after a block's steps.
const Term kBlockLatency = model("block_latency", 1260);
const Term kWindowLatency = model("window_latency", 738);
const Term kTeamLatency = model("team_latency", 90.2);
const Term kWarpSum = model("warp_sum", 0.394);
const Term kJoinedSum = model("joined_sum", 0.107);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 1.9);
const Term kMemory = model("memory", 0.629);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const bool halo = variant.feed == Feed::kHalo, gathers = variant.feed == Feed::kGather;
  const bool staged = price.family == Family::kSm75;
  const bool window = halo || gathers;
  const double area = variant.rows * variant.columns, bytes = variant.row_bytes;
  const double warp_area = variant.warp_rows * variant.warp_columns, warps = area / warp_area;
  const double input_rows = halo ? 1.0 * p.copy_rows / p.copy_taps : variant.rows;
  const double copied = (input_rows + variant.columns) * bytes;
  const double read = warps * (variant.warp_rows + variant.warp_columns) * bytes;
  const double transformed = variant.feed == Feed::kPrologue ? variant.warp_rows * bytes : 0;
  const double seeks = gathers * std::min(1.0, bytes / kUnitBytes / p.sources[0].units.value());

  const double steps = p.steps * plan.step_share;
  const double issued =
      std::max(area * bytes * price[kProduct], tensor_clocks(area, bytes, price)) +
      warps * (transformed * price[kTransformedByte] + price[kStep] + seeks * price[kSeek]);
  const double step =
      overlapped(issued, (read + copied) * price[kReadByte] + staged * copied * price[kStagedByte],
                 copied * price[kCopiedByte]);
  const Epilogue epilogue = whole_sum(block).epilogue;
  const double byte_sum = price[kResidualSum] * (epilogue.residual != Residual::kNone) +
                          price[kCurvedSum] * !epilogue.first.is_clamp() +
                          price[kStoredSum] * rounds_shortcut(block);
  const double work = variant.teams * (steps * step + warps * window * price[kWindowStart]) +
                      area * (price[kStoredSum] + block.makes_norm() * price[kMomentSum] +
                              block.layer().types.is_quantized() * byte_sum);

  const double warp_step = warp_area * bytes * price[kWarpProduct] +
                           copied / warps * price[kWarpCopy] + transformed * price[kWarpTransform] +
                           price[kWarpStep] + seeks * price[kWarpSeek] + halo * price[kWarpHalo] +
                           (p.stages == 1) * price[kSingleStage];
  const double latency =
      steps * overlapped(warp_step, price[kCopyLatency] / (staged ? 1 : p.stages));
  const double ends = price[kBlockLatency] + window * price[kWindowLatency] +
                      (variant.teams > 1) * price[kTeamLatency] + warp_area * price[kWarpSum] +
                      (variant.teams - 1) * area * price[kJoinedSum];

  const auto wave = [&](int blocks) {
    return blocks ? overlapped(blocks * work, latency) + ends : 0;
  };
  const int share = ceil_div(plan.blocks, price.device.multiprocessors);
  const double clocks = share / plan.resident * wave(plan.resident) + wave(share % plan.resident);
  // Whatever its factor, what L2 cannot hold moves no faster than the memory's peak.
  const Device& device = price.device;
  const double at_peak = (block.bytes() - device.l2_bytes) / device.memory_bytes_per_microsecond;
  const double moving = std::max(price[kMemory] * memory(block, price), at_peak);
  double start = price[kStart];
  if (const Step* norm = norm_of(block)) {
    const int64_t width = statistics_of(*norm).group_channels;
    start += cost::finish_norm(p.parts * width, p.batch * block.layer().filters / width, price);
  }
  return stand_in(price) * (start + overlapped(from_clocks(clocks, price), moving));
}

}  // namespace onnxfuse::sm80_gemm

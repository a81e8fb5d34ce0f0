// The cost model of the pipelined implicit-GEMM kernel. See plan/cost.hpp.
#include <algorithm>

#include "kernels/gemm/pipeline/schedule.hpp"
#include "plan/cost.hpp"

namespace onnxfuse::sm80_gemm {
namespace {

using namespace cost;

const Model model{"sm80_pipeline"};

// A multiprocessor's clocks: for each sum and byte of its length, and for each byte that ldmatrix
// reads or cp.async brings.
const Term kProduct = model("product", 0.00039);
const Term kReadByte = model("read_byte", 0.008);
const Term kCopiedByte = model("copied_byte", 0.028);
const Term kTransformedByte = model("transformed_byte", 0.012);
const Term kStoredSum = model("stored_sum", 0.08);
// The clocks that one warp takes by itself.
const Term kWarpProduct = model("warp_product", 0.0018);
const Term kWarpStep = model("warp_step", 120);
const Term kWarpSum = model("warp_sum", 0.3);
const Term kCopyLatency = model("copy_latency", 900);
const Term kBlockLatency = model("block_latency", 1500);
const Term kTeamLatency = model("team_latency", 60);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 2);
const Term kMemory = model("memory", 1);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const double area = variant.rows * variant.columns, bytes = variant.row_bytes;
  const double warp_area = variant.warp_rows * variant.warp_columns, warps = area / warp_area;
  const double input_rows =
      variant.feed == Feed::kHalo ? 1.0 * p.copy_rows / p.copy_taps : variant.rows;
  const double copied = (input_rows + variant.columns) * bytes;
  const double read = warps * (variant.warp_rows + variant.warp_columns) * bytes;
  const double transformed =
      variant.feed == Feed::kPrologue ? warps * variant.warp_rows * bytes : 0;
  const double step =
      overlapped(std::max(area * bytes * price[kProduct], tensor_clocks(area, bytes, price)) +
                     transformed * price[kTransformedByte],
                 (read + copied) * price[kReadByte], copied * price[kCopiedByte]);
  const double work = variant.teams * p.steps * step + area * price[kStoredSum];
  const double warp_step = warp_area * bytes * price[kWarpProduct] + price[kWarpStep];
  const double latency = p.steps * overlapped(warp_step, price[kCopyLatency] / p.stages) +
                         warp_area * price[kWarpSum] + price[kBlockLatency] +
                         (variant.teams - 1) * price[kTeamLatency];
  const double rounds = ceil_div(plan.blocks, price.device.multiprocessors);
  const double clocks = overlapped(rounds * work, std::ceil(rounds / plan.resident) * latency);
  return price[kStart] +
         overlapped(from_clocks(clocks, price), price[kMemory] * memory(block, price));
}

}  // namespace onnxfuse::sm80_gemm

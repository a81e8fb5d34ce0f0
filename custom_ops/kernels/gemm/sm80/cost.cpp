// The cost model of the general implicit-GEMM kernel. See plan/cost.hpp.
#include <algorithm>

#include "kernels/gemm/sm80/params.hpp"
#include "kernels/general/cost.hpp"

namespace onnxfuse::sm80 {
namespace {

using namespace cost;

// As many blocks as a multiprocessor's registers hold.
constexpr int kMostResident = 3;

const Model model{"sm80_gemm"};

// One step of a block, in clocks for each sum and for each row of its operands.
const Term kTensorSum = model("tensor_sum", 0.119);
const Term kExactSum = model("exact_sum", 0.333);
const Term kVectorRow = model("vector_row", 1.44);
const Term kPairedRow = model("paired_row", 8);
const Term kScalarRow = model("scalar_row", 16);
// The epilogue, in clocks for each sum and for each tile.
const Term kAlignedStore = model("aligned_store", 0.182);
const Term kScalarStore = model("scalar_store", 0.4);
const Term kTileEnd = model("tile_end", 33);
// The clocks that a block waits, for each step and once.
const Term kVectorLatency = model("vector_latency", 990);
const Term kPairedLatency = model("paired_latency", 1400);
const Term kScalarLatency = model("scalar_latency", 4100);
const Term kBlockLatency = model("block_latency", 190);
// Microseconds, and a factor on the time to move each operand once.
const Term kStart = model("start", 2);
const Term kMemory = model("memory", 1);

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const Params& p = plan.params;
  const double steps = ceil_div(p.length * size_of(variant.type), kRowBytes);
  const double area = variant.rows * variant.columns;
  const auto by_loads = [&](Term vectors, Term pairs, Term scalars) {
    return price[variant.vectors ? vectors : p.paired_loads ? pairs : scalars];
  };
  const double step =
      overlapped(area * price[variant.exact ? kExactSum : kTensorSum],
                 variant.exact ? 0 : tensor_clocks(area, kRowBytes, price),
                 (variant.rows + variant.columns) * by_loads(kVectorRow, kPairedRow, kScalarRow));
  const double epilogue =
      area * price[p.aligned_output ? kAlignedStore : kScalarStore] + price[kTileEnd];
  const double latency =
      steps * by_loads(kVectorLatency, kPairedLatency, kScalarLatency) + price[kBlockLatency];
  const double rounds = ceil_div<int64_t>(plan.blocks, price.device.multiprocessors);
  const int resident =
      std::clamp(price.device.blocks_that_fit(plan.shared_bytes), 1, kMostResident);
  const double clocks =
      overlapped(rounds * (steps * step + epilogue), std::ceil(rounds / resident) * latency);
  return price[kStart] + exposed_start(price) +
         overlapped(from_clocks(clocks, price), price[kMemory] * memory(block, price));
}

}  // namespace onnxfuse::sm80

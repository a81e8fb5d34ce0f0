// The cost model of the Hopper implicit-GEMM kernels. See plan/cost.hpp.
#include <algorithm>

#include "kernels/gemm/sm90/patch_schedule.hpp"
#include "plan/cost.hpp"

namespace onnxfuse::sm90 {
namespace {

using namespace cost;

constexpr int kWgmmaRows = 64, kProducerThreads = 64;
constexpr int kRegisters = 65536, kLightThreadRegisters = 96, kThreadRegisters = 168;
// The share of the multiprocessors that clusters of four or more blocks can fill.
constexpr double kLargeClusterReach = 10.0 / 11;

const Model model{"sm90_gemm"};

// Products: a factor on the tensor cores' time, the fewest columns that they are charged for, and
// the clocks to read 64 rows from shared memory.
const Term kTensorShare = model("tensor_share", 0.378);
const Term kFewestColumns = model("fewest_columns", 40);
const Term kSharedOperand = model("shared_operand", 5);
// Loads, in clocks for each row or byte.
const Term kMatrixRow = model("matrix_row", 0.42);
const Term kIm2colRow = model("im2col_row", 0.98);
const Term kHaloRow = model("halo_row", 0.98);
const Term kStraddlingRow = model("straddling_row", 0.3);
const Term kStraddlingWeightRow = model("straddling_weight_row", 2);
const Term kLoadByte = model("load_byte", 1.1e-4);
// The prologue, in clocks for each copy.
const Term kGateCopy = model("gate_copy", 171);
const Term kAffineCopy = model("affine_copy", 321);
// The epilogue, in clocks for each of a thread's sums.
const Term kSum = model("sum", 16.8);
const Term kCurvedSum = model("curved_sum", 3.2);
const Term kGeluSum = model("gelu_sum", 6);
const Term kResidualSum = model("residual_sum", 5.3);
const Term kGeneralSum = model("general_sum", 25.4);
const Term kShortcutSum = model("shortcut_sum", 10);  // where it is rounded to bytes
// In a long run, the warpgroups fall out of step and fill each other's waits. So the chain counts
// for less, and the load on the multiprocessor for more.
const Term kLongOnset = model("long_onset", 16);
const Term kLongChain = model("long_chain", 0.6);
const Term kLongBusy = model("long_busy", 0.4);
// A factor on the whole, for tiles of over 128 filters.
const Term kWide = model("wide", 1.03);
// The chain through one warpgroup, in clocks.
const Term kInputLatency = model("input_latency", 830);
const Term kHaloLatency = model("halo_latency", 830);
const Term kWeightLatency = model("weight_latency", 974);
const Term kStepIssue = model("step_issue", 129);
const Term kResidentStepIssue = model("resident_step_issue", 40);
const Term kCopyIssue = model("copy_issue", 43);
const Term kRowHaloIssue = model("row_halo_issue", 66);
const Term kTileLatency = model("tile_latency", 964);
// Factors: on the main loop that the second warpgroup waits for, on the parts of a chain that keep
// a multiprocessor busy, and on clusters that must wait for a place.
const Term kAlternateLag = model("alternate_lag", 0.56);
const Term kProductsBusy = model("products_busy", 1);
const Term kLoadsBusy = model("loads_busy", 1);
const Term kEpilogueBusy = model("epilogue_busy", 0.57);
const Term kPrologueBusy = model("prologue_busy", 0.48);
const Term kClusterWait = model("cluster_wait", 1.73);
// Starting and finishing, in microseconds.
const Term kStart = model("start", 0.5);
const Term kCrowding = model("crowding", 1.5);
const Term kBlockStart = model("block_start", 0.24);
const Term kSharedStart = model("shared_start", 0.05);
const Term kWarpgroupStart = model("warpgroup_start", 0.07);
const Term kPrologueStart = model("prologue_start", 0.13);
const Term kFirstCopyByte = model("first_copy_byte", 2.6e-5);
const Term kExchange = model("exchange", 0.0245);
const Term kCrowdedExchange = model("crowded_exchange", 0.055);
const Term kExchangedSum = model("exchanged_sum", 0.0155);
const Term kWeightQueue = model("weight_queue", 2.2e-3);
// Factors on the bytes that come from L2.
const Term kL2Input = model("l2_input", 0.45);
const Term kL2HaloInput = model("l2_halo_input", 0.45);
const Term kL2StraddlingInput = model("l2_straddling_input", 1.035);
const Term kL2Weights = model("l2_weights", 0.1935);
const Term kL2SpreadWeights = model("l2_spread_weights", 0.3);
const Term kL2SplitLines = model("l2_split_lines", 0.2115);
const Term kL2HaloSplitLines = model("l2_halo_split_lines", 0.2115);
// Factors on the time to move each operand once.
const Term kMemory = model("memory", 0.75);
const Term kPartialLines = model("partial_lines", 0.09);
const Term kRaggedLines = model("ragged_lines", 1.25);
const Term kRaggedGroupLines = model("ragged_group_lines", 0.35);
const Term kEvictions = model("evictions", 0.1);
const Term kCrowdedMemory = model("crowded_memory", 0.04);  // in int8, for each further block
const Term kIdleMemory = model("idle_memory", 1.6);
// Where effects set in: tiles for each multiprocessor, and the layer's size in L2s.
const Term kSplitLinesOnset = model("split_lines_onset", 2);
const Term kSpreadOnset = model("spread_onset", 6);  // in tiles of filters
const Term kEvictionsOnset = model("evictions_onset", 4);

// The patch kernel has the terms above, and these.
const Model patch_model{"sm90_patch"};

// Clocks for each row of a box, and for each 512 bytes of it that one warp transforms.
const Term kBoxRow = patch_model("box_row", 0.6);
const Term kTransformedRun = patch_model("transformed_run", 130);
const Term kSnakeRun = patch_model("snake_run", 200);  // on top of that
// The part of one warp's time for that which the products lose, since they share its memory.
const Term kTransformBusy = patch_model("transform_busy", 0.06);
// Clocks for each of a thread's sums.
const Term kGatheredSum = patch_model("gathered_sum", 8);
// A factor on the products of two consumers that fill each other's gaps.
const Term kOverlap = patch_model("overlap", 0.87);
// And on those that take their rows from registers.
const Term kStacked = patch_model("stacked", 0.8);
// Microseconds. On small layers the two kernels are alike, and the other's terms are fitted there.
const Term kPatchStart = patch_model("start", 0.6);

// One block's part of one tile.
struct TileWork {
  double copies, steps;
  double input_bytes, streamed_weight_bytes;
  double products, loads, prologue, epilogue;  // in clocks
};

// A row that starts or ends inside a sector is slower to fetch.
bool straddles(const ConvProblem& problem) {
  const int size = size_of(problem.types.weights);
  return (problem.input_pitch() | problem.group_channels()) * size % kSectorBytes != 0;
}

TileWork tile_work(const Variant& variant, const Schedule& plan, const Block& block,
                   const Pricing& price) {
  const ConvProblem problem = whole_sum(block);
  const Step* const shortcut = shortcut_of(block);
  TileWork work{.copies = double(ceil_div(plan.copies, variant.split))};
  work.steps = std::min<double>(work.copies * plan.steps_per_copy, plan.steps);
  const double share = work.steps / plan.steps;
  const double rows = work.copies * plan.phases * plan.copy_rows;
  work.input_bytes = rows * plan.row_bytes;
  work.streamed_weight_bytes = plan.resident_weights ? 0 : work.steps * plan.weight_stage_bytes;

  const auto spans = [&](int64_t channels) {
    return ceil_div<int64_t>(channels * size_of(problem.types.weights), kProductBytes);
  };
  const double products =
      (plan.steps - plan.shortcut_copies) / plan.chunks * spans(problem.group_channels()) +
      (shortcut ? spans(shortcut->layer.channels) : 0);
  // The narrowest products wait for their rows from shared memory.
  const double columns = std::max<double>(variant.columns, price[kFewestColumns]);
  work.products = products * share * variant.tile_rows() / kWgmmaRows *
                  (price[kTensorShare] * tensor_clocks(kWgmmaRows * columns, kProductBytes, price) +
                   price[kSharedOperand] * !variant.prologue);
  const double weight_rows = work.streamed_weight_bytes / plan.row_bytes;
  work.loads = rows * price[variant.halo ? kHaloRow
                            : plan.rank  ? kIm2colRow
                                         : kMatrixRow] +
               straddles(problem) *
                   (price[kStraddlingRow] * rows + price[kStraddlingWeightRow] * weight_rows) +
               price[kLoadByte] * (work.input_bytes + work.streamed_weight_bytes);
  work.prologue =
      variant.prologue * work.copies * price[problem.prologue.gate ? kGateCopy : kAffineCopy];
  const Epilogue& epilogue = problem.epilogue;
  work.epilogue =
      variant.sums() *
      (price[kSum] + price[kCurvedSum] * !epilogue.first.is_clamp() +
       price[kGeluSum] * (epilogue.first.kind == ActivationKind::kGelu) +
       price[kResidualSum] * (epilogue.residual != Residual::kNone) +
       price[kGeneralSum] * !epilogue.is_common() + price[kShortcutSum] * rounds_shortcut(block));
  return work;
}

// The longest chain of tiles through one warpgroup, plus the load on the busiest multiprocessor.
double clocks(const Variant& variant, const Schedule& plan, const TileWork& work,
              const Pricing& price) {
  const int multiprocessors = price.device.multiprocessors;
  const int shares = plan.tiles * variant.split, turns = ceil_div(shares, plan.blocks);
  const int rounds = std::max(ceil_div(shares, multiprocessors), turns);
  // A short ring exposes the latency of its loads.
  const double input_waits =
      plan.input_stages < work.copies * turns
          ? price[variant.halo ? kHaloLatency : kInputLatency] * work.copies / plan.input_stages
          : 0;
  const double weight_waits =
      plan.resident_weights ? 0 : price[kWeightLatency] * work.steps / plan.weight_stages;
  const bool is_quick = plan.resident_products && turns > variant.warpgroups();
  const double issue = price[is_quick ? kResidentStepIssue : kStepIssue] * work.steps +
                       price[plan.halo_axes == 1 ? kRowHaloIssue : kCopyIssue] * work.copies +
                       work.prologue;
  const double main_loop = overlapped(issue, work.products, work.loads, input_waits, weight_waits);

  const bool alternates = variant.consumers == Consumers::kPingPong;
  const double chain =
      ceil_div(turns, 1 + alternates) * (main_loop + work.epilogue + price[kTileLatency]) +
      (alternates && turns % 2 == 0 ? price[kAlternateLag] * main_loop : 0);
  const double arithmetic =
      variant.tile_rows() / variant.rows *
      (price[kEpilogueBusy] * work.epilogue + price[kPrologueBusy] * work.prologue);
  const double busy = rounds * overlapped(price[kProductsBusy] * work.products,
                                          price[kLoadsBusy] * work.loads, arithmetic);
  const bool waits = variant.split > 2 &&
                     plan.blocks > kLargeClusterReach * multiprocessors * variant.blocks_per_sm;
  const double length =
      onset(rounds * variant.tile_rows() * variant.columns / (64.0 * 128), price[kLongOnset]);
  return (chain / (1 + length * price[kLongChain]) + busy * (1 + length * price[kLongBusy])) *
         (waits ? price[kClusterWait] : 1);
}

// Starting and finishing. The more of a multiprocessor it takes, the less overlaps its neighbours.
double overhead(const Variant& variant, const Schedule& plan, double load, const Pricing& price) {
  const double registers = 1.0 * (kWarpgroupThreads * variant.warpgroups() + kProducerThreads) *
                           (variant.is_light() ? kLightThreadRegisters : kThreadRegisters) /
                           kRegisters;
  const double shared =
      1.0 * plan.shared_bytes / (price.device.shared_bytes_per_block + kReservedSharedBytes);
  const double exchange =
      variant.split * (price[kExchange] + price[kCrowdedExchange] * load * load) +
      price[kExchangedSum] * variant.sums();
  return price[kStart] + price[kCrowding] * std::min(load * std::max(registers, shared), 1.0) +
         price[kBlockStart] * load + price[kSharedStart] * shared +
         price[kWarpgroupStart] * (variant.warpgroups() - 1) +
         price[kPrologueStart] * variant.prologue +
         price[kFirstCopyByte] * plan.phases * plan.copy_rows * plan.row_bytes +
         (variant.split > 1 ? exchange : 0);
}

// Every tile's loads, which L2 serves.
double l2_time(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
               const TileWork& work, const Pricing& price) {
  // A row of weights across two cache lines takes two requests, which shows in a long stream.
  const bool splits_lines =
      problem.group_channels() * size_of(problem.types.weights) % plan.row_bytes;
  const double stream =
      onset(1.0 * plan.tiles / price.device.multiprocessors, price[kSplitLinesOnset]);
  // Blocks that read the same weights at once share the requests. Many filters leave few such.
  const double spread = onset(plan.tiles_n, price[kSpreadOnset]) * stream;
  const double bytes =
      price[straddles(problem) ? kL2StraddlingInput
            : variant.halo     ? kL2HaloInput
                               : kL2Input] *
          work.input_bytes +
      (price[kL2Weights] + price[kL2SpreadWeights] * spread +
       price[variant.halo ? kL2HaloSplitLines : kL2SplitLines] * splits_lines * stream) *
          work.streamed_weight_bytes;
  return l2_traffic(bytes * plan.tiles * variant.split, price);
}

double memory_time(const Variant& variant, const Schedule& plan, const Block& block, double load,
                   const Pricing& price) {
  const ConvProblem& problem = block.layer();
  const int size = size_of(problem.types.weights);
  // Narrow tiles write parts of lines.
  const bool ragged = problem.output_pitch() * size % (2 * kSectorBytes) != 0;
  const double narrowness =
      plan.tiles_n > 1 ? 1.0 * kLineBytes / std::min(variant.columns * size, 2 * kLineBytes) : 0;
  const Term lines = !ragged              ? kPartialLines
                     : problem.groups > 1 ? kRaggedGroupLines
                                          : kRaggedLines;
  // Many rows in flight push out of L2 those that their neighbours are about to read.
  const double evictions =
      problem.taps() == 1
          ? 0
          : onset(block.bytes() / price.device.l2_bytes, price[kEvictionsOnset]) *
                std::log2(variant.tile_rows() * variant.blocks_per_sm / double(kWgmmaRows));
  // Few blocks cannot keep the memory busy.
  return memory(block, price) * (1 + price[kIdleMemory] * std::max(1 - load, 0.0)) *
         (price[kMemory] + price[lines] * narrowness + price[kEvictions] * evictions +
          price[kCrowdedMemory] * problem.types.is_quantized() * (variant.blocks_per_sm - 1));
}

double time_of(const Variant& variant, const Schedule& plan, const Block& block,
               const TileWork& work, const Pricing& price) {
  const ConvProblem problem = whole_sum(block);
  const double load = double(plan.blocks) / price.device.multiprocessors;
  // Blocks that fetch the same straddling weights queue for them.
  const double queue =
      straddles(problem) * price[kWeightQueue] * work.steps * plan.blocks / plan.tiles_n;
  return overhead(variant, plan, load, price) + queue +
         overlapped(from_clocks(clocks(variant, plan, work, price), price),
                    l2_time(variant, plan, problem, work, price),
                    memory_time(variant, plan, block, load, price));
}

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const TileWork work = tile_work(variant, plan, block, price);
  return time_of(variant, plan, block, work, price) * (variant.columns > 128 ? price[kWide] : 1);
}

double patch::estimate(const Variant& given, const Schedule& plan, const Block& block,
                       const Pricing& price) {
  const ConvProblem problem = whole_sum(block);
  sm90::Variant variant = given;
  variant.halo = plan.halo_axes > 0;
  TileWork work = tile_work(variant, plan, block, price);
  if (given.stacks) work.products *= kStackTaps * price[kStacked];
  if (problem.transposed && plan.tiles > plan.blocks) {  // a block meets long and short phases
    const double mean = 1.0 * problem.taps() / (plan.phase_count * plan.steps_per_copy);
    work.steps *= mean, work.products *= mean, work.streamed_weight_bytes *= mean;
  }
  if (plan.overlaps && variant.blocks_per_sm == 1) work.products *= price[kOverlap];
  double start = price[kPatchStart];
  work.loads = price[kBoxRow] * work.copies * plan.copy_rows +
               price[kLoadByte] * (work.input_bytes + work.streamed_weight_bytes);
  if (plan.transform_warps) {
    const double runs =
        problem.prologue.any() * work.input_bytes * plan.chunks / plan.copies / (16 * kWarpThreads);
    const double run =
        price[kTransformedRun] + price[kSnakeRun] * problem.prologue.activation.is_snake();
    const double transform = run * (runs / plan.transform_warps + work.copies);
    work.loads = overlapped(work.loads, transform);
    work.products += price[kTransformBusy] * price[kTransformedRun] * runs;
    start += from_clocks(transform / work.copies, price);
  }
  if (const Step* norm = norm_of(block)) {
    work.epilogue += price[kGatheredSum] * variant.sums();
    const int64_t width = statistics_of(*norm).group_channels;
    start += cost::finish_norm(plan.parts * width, problem.batch * problem.filters / width, price);
  }
  return start + time_of(variant, plan, block, work, price);
}

}  // namespace onnxfuse::sm90

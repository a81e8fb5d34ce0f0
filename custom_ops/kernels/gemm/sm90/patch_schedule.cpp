#include "kernels/gemm/sm90/patch_schedule.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <numeric>

#include "kernels/device/sm90/shared_layout.hpp"

namespace onnxfuse::sm90::patch {
namespace {

constexpr int kMostInputStages = 8, kMostWeightStages = 64;
constexpr int kAllBarrierBytes =
    (3 * kMostInputStages + 2 * kMostWeightStages + 4) * kBytesPerBarrier;
constexpr int kTransformWarps = 6;  // with the two that load, they make two warpgroups
constexpr int kMaxBoxSide = 256, kMaxReach = 1024;

bool accepts(const Variant& variant, const ConvProblem& problem) {
  using enum ActivationKind;
  const Activation& activation = problem.prologue.activation;
  if (!activation.is_clamp() && activation.kind != kSilu && activation.kind != kLeakyRelu &&
      activation.kind != kGelu && activation.kind != kSnake)
    return false;
  if (variant.transforms != (problem.prologue.any() || problem.pads_with_input())) return false;
  for (const Axis& axis : problem.axes)
    if ((axis.kernel - 1) * axis.dilation > kMaxReach ||
        axis.stride > (problem.transposed ? kMaxPhases : 1))
      return false;
  // The residual is prefetched in runs of channels.
  if (problem.residual_broadcast & kChannelAxis) return false;
  return problem.channels % 8 == 0 && problem.filters % 8 == 0 && problem.taps() <= kMaxTaps &&
         Shuffle::suits(problem) &&
         (variant.columns == 32 || problem.filters > variant.columns / 2);
}

bool plan_walks(const ConvProblem& problem, Schedule& plan) {
  plan.phase_count = plan.steps_per_copy = 1;
  for (int i = 0; i < 3; ++i) {
    const int64_t line = i == 0 ? problem.output_area() : 1;
    const Walk& walk = plan.walks[i] = {
        problem.is_pointwise() ? Axis{line, line} : problem.axes[2 - i], problem.transposed};
    // Every phase needs a tap.
    if (walk.axis.kernel < walk.phases || std::gcd(walk.axis.dilation, walk.phases) > 1)
      return false;
    // A padding's source must be in the box.
    const int sources = problem.pad_mode == PadMode::kReflect ? walk.reach / 2 : walk.reach;
    if (problem.pads_with_input() && walk.widest_pad() > sources) return false;
    plan.phase_count *= walk.phases;
    plan.steps_per_copy *= ceil_div(int(walk.axis.kernel), walk.phases);
  }
  return plan.phase_count <= kMaxPhases;
}

// Stacks run along the depth or else the height, and take rows of 64 bytes or more.
bool plan_stacks(const ConvProblem& problem, Schedule& plan) {
  for (const int i : {1, 2})
    if (plan.walks[i].axis.kernel == kStackTaps && plan.walks[i].axis.dilation == 1)
      plan.stack_axis = i;
  plan.steps_per_copy /= kStackTaps;
  return plan.stack_axis && !problem.transposed && problem.channels > 16;
}

// Of the ways to lay out a tile's blocks, takes the one with the fewest rows to multiply and copy.
bool plan_patch(const Variant& variant, Schedule& plan) {
  const int doublings = std::countr_zero(unsigned(variant.tile_rows() / 64));
  double least = INFINITY;
  for (const bool in_line : {false, true})
    for (int x = doublings; x >= 0; --x)
      for (int y = doublings - x; y >= 0; --y) {
        const int shifts[3] = {x, y, doublings - x - y},
                  block[3] = {in_line ? 64 : 8, in_line ? 1 : 8, 1};
        if (variant.stacks && (in_line || shifts[plan.stack_axis] < doublings)) continue;
        int patch[3], patches[3], box[3];
        for (int i = 0; i < 3; ++i) {
          patch[i] = block[i] << shifts[i], box[i] = patch[i] + plan.walks[i].reach;
          patches[i] = ceil_div(plan.walks[i].positions, patch[i]);
        }
        const int boxes = box[1] * box[2] == 1 ? ceil_div(box[0], kMaxBoxSide) : 1;
        if (boxes > 1) box[0] = round_up(box[0], 8 * boxes);  // each starts a swizzle's period
        if (std::max({box[0] / boxes, box[1], box[2]}) > kMaxBoxSide) continue;
        const int rows = box[0] * box[1] * box[2];
        const double work = 1.0 * patches[0] * patches[1] * patches[2] *
                            (variant.tile_rows() * std::min(plan.steps_per_copy, 9) + 2 * rows);
        if (work >= least) continue;
        least = work, plan.in_line = in_line, plan.boxes = boxes, plan.copy_rows = rows;
        std::ranges::copy(shifts, plan.block_shifts), std::ranges::copy(patch, plan.patch);
        std::ranges::copy(patches, plan.patches), std::ranges::copy(box, plan.box);
      }
  return least < INFINITY && plan.copy_rows < 1 << 13;
}

// A shortcut's input is copied in the same boxes, which must then hold the patch itself.
bool plan_shortcut(const ConvProblem& shortcut, Schedule& plan) {
  plan.shortcut_copies = ceil_div(int(shortcut.channels), 64);
  return shortcut.is_pointwise() && shortcut.channels % 8 == 0 &&
         std::ranges::all_of(plan.walks,
                             [](const Walk& walk) { return -walk.lower <= walk.reach; });
}

// Shares `room` bytes between the two rings, for chunks of `row_bytes`. A walker keeps its weights
// if it keeps its phase. Otherwise the phases rotate, since they may differ in length.
bool plan_rings(const Variant& variant, const ConvProblem& problem, int room, int row_bytes,
                Schedule& plan) {
  const int input = round_up(plan.copy_rows * row_bytes, 1024),
            weights = variant.taps_per_step() * variant.columns * row_bytes;
  plan.row_bytes = row_bytes, plan.input_stage_bytes = input, plan.weight_stage_bytes = weights;
  plan.chunks = ceil_div(int(problem.channels) * 2, row_bytes);
  plan.copies = plan.chunks + plan.shortcut_copies;
  plan.steps = plan.chunks * plan.steps_per_copy + plan.shortcut_copies;

  const int items = plan.tiles / plan.tiles_n, turns = ceil_div(items, plan.walkers);
  const int useful = int(std::min<int64_t>(int64_t{plan.copies} * turns, kMostInputStages));
  // One stage is in use, and the others cover the clocks from a request to a ready box.
  const int latency = (plan.transform_warps ? 4000 : 1500) + input / 32;
  const int taps = plan.steps_per_copy * variant.taps_per_step();
  const int lasts = taps * variant.tile_rows() * row_bytes / 2048 *
                    std::max(variant.columns / 2, 16 + variant.columns / 4);
  const int wanted =
      std::min(useful, std::max(1 + ceil_div(latency, lasts), plan.shortcut_copies ? 4 : 0));

  const int steady = turns == 1 ? plan.walkers : plan.walkers / plan.phase_count * plan.phase_count;
  const bool alike = turns == 1 || taps * plan.phase_count == problem.taps();
  plan.resident_weights = alike && steady > 0 && ceil_div(items, steady) == turns &&
                          plan.steps <= kMostWeightStages &&
                          plan.steps * weights + wanted * input <= room;
  if (plan.resident_weights) {
    plan.walkers = steady, plan.weight_stages = plan.steps;
    plan.input_stages = std::min(useful, (room - plan.steps * weights) / input);
    return true;
  }
  const int fewest_weights = std::max(plan.steps_per_copy > 1 ? 4 : wanted, (16 << 10) / weights);
  plan.input_stages = std::min(wanted, (room - fewest_weights * weights) / input);
  plan.input_stages = std::max(plan.input_stages, std::min(useful, 2));
  plan.weight_stages = std::min((room - plan.input_stages * input) / weights, kMostWeightStages);
  if (turns == 1) plan.weight_stages = std::min(plan.weight_stages, std::max(plan.steps, 4));
  if (plan.weight_stages < 4) return false;
  while (!alike && std::gcd(plan.walkers, plan.phase_count) > 1) --plan.walkers;
  return true;
}

}  // namespace

Walk::Walk(const Axis& given, bool is_transposed)
    : axis(given),
      transposed(is_transposed),
      phases(transposed ? int(axis.stride) : 1),
      positions(ceil_div(int(axis.output), phases)) {
  const int first = offset_of(0), last = offset_of(int(axis.kernel) - 1);
  lower = std::min(first, last), reach = std::abs(last - first);
}

// A transposed convolution's output o reads the input (o + pad - tap * dilation) / stride.
int Walk::phase_of(int tap) const {
  return int(((tap * axis.dilation - axis.pad) % phases + phases) % phases);
}

int Walk::offset_of(int tap) const {
  const int ahead = int(tap * axis.dilation - axis.pad);
  return transposed ? (phase_of(tap) - ahead) / phases : ahead;
}

int Walk::widest_pad() const {
  return std::max(-lower, positions + lower + reach - int(axis.input));
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem problem = whole_sum(block);
  // The other kernel is as quick on a plain matrix, and has more tiles.
  if (has_register_prologue(problem) && !norm_of(block) && problem.stores_plainly()) return {};
  Schedule plan{};
  if (!accepts(variant, problem) || !plan_walks(problem, plan) ||
      (variant.stacks && !plan_stacks(problem, plan)) || !plan_patch(variant, plan))
    return {};
  plan.transform_warps = variant.transforms * kTransformWarps;
  // Registers are traded between whole warpgroups.
  const int extra_warps = variant.trades() ? kTransformWarps : plan.transform_warps;
  plan.threads = 32 * (4 * variant.warpgroups() + 2 + extra_warps);
  plan.phases = 1, plan.halo_axes = plan.steps_per_copy > 1 ? 2 : 0;
  plan.tiles_n = plan.tiles_per_group = ceil_div(int(problem.filters), variant.columns);
  const int64_t per_sample =
      int64_t{plan.phase_count} * plan.patches[0] * plan.patches[1] * plan.patches[2];
  if (per_sample * problem.batch * plan.tiles_n >= 1 << 30) return {};
  const int items = int(per_sample * problem.batch);
  plan.items_per_sample = int(per_sample), plan.tiles = items * plan.tiles_n;
  plan.walkers =
      std::clamp(device.multiprocessors * variant.blocks_per_sm / plan.tiles_n, 1, items);

  if (problem.epilogue.residual != Residual::kNone)
    plan.residual_bytes = variant.warpgroups() * variant.rows * variant.columns * 2;
  else if (norm_of(block))
    plan.residual_bytes = 4 * variant.warpgroups() * variant.columns * sizeof(PartialSums);
  const int fixed = plan.residual_bytes + kAllBarrierBytes;
  const int room = shared_budget(variant, device) - fixed;
  // A row that is half zeros is slow to copy, and a stack is a long enough step on half a row.
  const bool halves = variant.stacks && (problem.channels - 1) % 64 < 32;
  const int widest = halves ? 64 : row_bytes_for(problem.channels * 2);
  if (const Step* shortcut = shortcut_of(block)) {
    if (widest < 128 || !plan_shortcut(shortcut->layer, plan)) return {};
  }
  if (!plan_rings(variant, problem, room, widest, plan) &&
      (widest < 128 || plan.shortcut_copies || !plan_rings(variant, problem, room, 64, plan)))
    return {};
  const bool alternates = variant.consumers == Consumers::kPingPong;
  // Half a multiprocessor leaves two consumers too short a ring of weights.
  if (alternates && variant.blocks_per_sm > 1 && !plan.resident_weights) return {};
  plan.overlaps = alternates && plan.resident_weights && plan.input_stages > 2;
  plan.blocks = plan.walkers * plan.tiles_n;
  plan.shared_bytes = fixed + plan.input_stages * plan.input_stage_bytes +
                      plan.weight_stages * plan.weight_stage_bytes;

  if (norm_of(block)) {  // a part for each consumer that meets the sample
    plan.parts = std::min(plan.walkers << alternates, plan.items_per_sample) *
                 (variant.tile_rows() / variant.rows);
    plan.workspace_bytes = problem.batch * problem.filters * plan.parts * sizeof(PartialSums);
  }
  return plan;
}

}  // namespace onnxfuse::sm90::patch

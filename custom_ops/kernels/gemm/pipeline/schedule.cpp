#include "kernels/gemm/pipeline/schedule.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "core/family.hpp"

namespace onnxfuse::sm80_gemm {
namespace {

constexpr int kStageCounts[] = {6, 4, 3, 2};  // those that await_stage() knows
constexpr int kTuringStageCounts[] = {2, 1};
constexpr int kMostBlocks = 16;  // on a multiprocessor

// Threads hold 32-bit offsets in units, which also reach into the padding, and masks of taps.
bool can_gather(const ConvProblem& problem) {
  const int size = size_of(problem.types.weights);
  double reach = problem.input_pixels(), pitch = 1;
  int64_t bits = 0;
  for (int i = 2; i >= 0; --i) {
    const Axis& axis = problem.axes[i];
    if (!can_walk(axis, problem.transposed)) return false;
    bits += ceil_div(axis.kernel, problem.transposed ? axis.stride : 1);
    reach += pitch * (axis.pad + axis.kernel * axis.dilation + axis.output * axis.stride);
    pitch *= axis.input;
  }
  return bits <= kMaskBits && reach * problem.input_pitch() * size / kUnitBytes < INT32_MAX &&
         problem.group_channels() * size % kUnitBytes == 0 &&
         problem.group_filters() * size % kUnitBytes == 0;
}

// A residual with one row for each sample, or for all, which comes before any activation.
bool has_sample_residual(const ConvProblem& problem) {
  const int broadcast = problem.residual_broadcast;
  for (int i = 0; i < 3; ++i)
    if (problem.axes[i].output > 1 && !(broadcast & kDepthAxis << i)) return false;
  return broadcast && !(broadcast & kChannelAxis) && problem.epilogue.residual == Residual::kAdd &&
         problem.epilogue.first.kind == ActivationKind::kIdentity;
}

ResidualRead residual_read_of(const ConvProblem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  if (has_sample_residual(problem)) return ResidualRead::kIntoSums;
  if (epilogue.residual == Residual::kNone || problem.residual_broadcast)
    return ResidualRead::kNever;
  if (problem.types.is_quantized()) return ResidualRead::kEarly;
  return epilogue.residual == Residual::kAdd && epilogue.first.kind == ActivationKind::kIdentity
             ? ResidualRead::kIntoSums
             : ResidualRead::kEarly;
}

// Only the general epilogue reads any other broadcast residual.
bool broadcasts_late(const ConvProblem& problem) {
  return problem.epilogue.residual != Residual::kNone &&
         residual_read_of(problem) == ResidualRead::kNever;
}

bool accepts(const Variant& variant, ConvProblem problem) {
  if (!can_gather(problem) || !Shuffle::suits(problem)) return false;
  if (variant.columns > 32 && problem.group_filters() <= variant.columns / 2) return false;
  if (broadcasts_late(problem) && !has_general_epilogue(variant.feed, variant.columns))
    return false;
  if (variant.feed == Feed::kHalo)
    return problem.taps() > 1 && problem.taps() <= kMaskBits &&
           std::ranges::all_of(problem.axes, [](const Axis& axis) {
             return axis.stride == 1 && axis.input >= axis.output;
           });
  if (variant.feed == Feed::kGather) return true;
  if (variant.feed == Feed::kPointwise) return problem.is_pointwise();
  // Within a sample, a norm is a scale and a shift.
  problem.prologue.affine |= std::exchange(problem.prologue.norm, false);
  const int64_t samples = (variant.rows - 2) / problem.output_area() + 2;
  return problem.prologue.any() && has_register_prologue(problem) &&
         (!problem.prologue.gate || std::min(samples, problem.batch) <= kSideRows);
}

// A warp takes the pivot of its moments from its first eight rows, so one of those must have an
// output unless no later row has.
bool has_pivots(const Source& source) {
  const auto unused = [&](int i) {
    const AxisWalk& axis = source.axes[i];
    return axis.positions.value() - axis.output / axis.phases.value();
  };
  return unused(2) < 8 && source.axes[2].output >= source.axes[2].phases.value() &&
         (unused(1) == 0 || source.axes[0].positions.value() == 1);
}

Source source_of(const Variant& variant, const ConvProblem& problem) {
  const int run = kUnitBytes / size_of(problem.types.weights);
  const int units = int(problem.group_channels() / run);
  Source source{};
  source.units = Divisor(units), source.pitch = int(problem.input_pitch() / run);
  source.filter_units = int(problem.taps() * units), source.length = units;
  for (int i = 0; i < 3; ++i) {
    source.axes[i] = walk_of(problem.axes[i], problem.transposed);
    if (variant.feed == Feed::kHalo) source.axes[i].positions = Divisor(problem.axes[i].input);
    source.dilations[i] = Divisor(problem.axes[i].dilation);
    source.length *= source.axes[i].taps.value();
  }
  source.steps = ceil_div(source.length, variant.row_bytes / kUnitBytes * variant.teams);
  return source;
}

// A copy serves `tap_rows` rows of taps. Refuses one that saves nothing, or leaves teams idle.
bool plan_halo(const Variant& variant, const ConvProblem& problem, int64_t tap_rows, bool turing,
               Params& p) {
  const auto& [depth, height, width] = problem.axes;
  const int64_t row = variant.rows + (width.kernel - 1) * width.dilation;
  const int64_t rows = row + (tap_rows - 1) * height.dilation * width.input;
  const int chunks = ceil_div(p.sources[0].units.value() * kUnitBytes, variant.row_bytes);
  const int copies = int(chunks * depth.kernel * height.kernel / tap_rows);
  const int held =
      held_halo_units(variant.thread_sums()) * variant.threads() * kUnitBytes / variant.row_bytes;
  if (rows > std::min<int64_t>(row * tap_rows, turing ? held : 4096) ||
      tap_rows * width.kernel == 1)
    return false;
  p.copy_rows = int(rows), p.copy_taps = int(tap_rows * width.kernel);
  p.taps = int(problem.taps());
  for (int tap = 0; tap < p.taps; tap += width.kernel) p.row_starts |= 1u << tap;
  for (int tap = 0; tap < p.taps; tap += width.kernel * height.kernel) p.plane_starts |= 1u << tap;
  p.plane_copies = Divisor(height.kernel / tap_rows), p.chunk_copies = Divisor(copies / chunks);
  p.team_copies = ceil_div(copies, variant.teams), p.steps = p.team_copies * p.copy_taps;
  return 4 * copies >= 3 * p.team_copies * variant.teams;
}

// A team has a ring of inputs and then one of weights, neither longer than it can use. The teams'
// sums and a late residual take the rings' place afterwards.
void lay_out(const Variant& variant, int stages, bool turing, Schedule& plan) {
  Params& p = plan.params;
  const bool halo = variant.feed == Feed::kHalo;
  const int slots = std::min(stages, p.steps), area = variant.rows * variant.columns;
  const int rows = variant.rows + (variant.feed == Feed::kPrologue ? kSideRows : 0);
  p.stages = stages;
  p.input_slot_bytes = round_up((halo ? p.copy_rows : rows) * variant.row_bytes, 128);
  const auto halos = [&] {
    return turing ? 1 : std::min(1 + ceil_div(stages - 1, p.copy_taps), p.team_copies);
  };
  p.input_ring_bytes = p.input_slot_bytes * (halo ? halos() : slots);
  p.weight_ring_bytes = slots * variant.columns * variant.row_bytes;
  p.team_bytes = p.input_ring_bytes + p.weight_ring_bytes;
  p.zeros_offset = variant.teams * p.team_bytes;
  const int rings = p.zeros_offset + (halo ? kZeroBytes : 0);
  const int exchange = (variant.teams - 1) * area * int(sizeof(float));
  const int residual = p.residual_read >= ResidualRead::kEarly ? area * size_of(variant.type) : 0;
  p.residuals_offset =
      p.residual_read == ResidualRead::kEarly ? std::max(rings, exchange) : exchange;
  plan.shared_bytes = std::max(rings, p.residuals_offset + residual);
}

// Resident blocks come first, as far as the grid has them. Then come a halo that serves more taps,
// an early residual and more stages.
std::optional<Schedule> best_layout(const Variant& variant, const ConvProblem& problem,
                                    const Device& device, Room room, Schedule plan) {
  const bool turing = family_of(device) == Family::kSm75;
  const int threads = most_threads(variant.feed, variant.thread_sums(), turing);
  const int wanted = std::min({ceil_div(plan.blocks, device.multiprocessors), room.most_blocks,
                               threads / (variant.threads() * variant.teams)});
  if (wanted == 0) return {};
  const ResidualRead first_read = plan.params.residual_read;
  std::optional<Schedule> best;
  for (const int64_t tap_rows : {problem.axes[1].kernel, int64_t{1}}) {
    if (variant.feed == Feed::kHalo && !plan_halo(variant, problem, tap_rows, turing, plan.params))
      continue;
    for (const ResidualRead read : {first_read, ResidualRead::kLate}) {
      plan.params.residual_read = read;
      for (const int stages : turing ? std::span<const int>(kTuringStageCounts) : kStageCounts) {
        lay_out(variant, stages, turing, plan);
        plan.resident =
            std::min(wanted, device.blocks_that_fit(plan.shared_bytes + room.other_bytes));
        if (plan.resident == wanted) return plan;
        if (plan.resident > (best ? best->resident : 0)) best = plan;
      }
      // A shortcut's bytes must outlast the stages.
      if (first_read != ResidualRead::kEarly || plan.params.sources[1].steps) break;
    }
    if (variant.feed != Feed::kHalo) break;
  }
  return best;
}

}  // namespace

std::string Variant::name() const {
  constexpr const char* kFeeds[] = {"gather", "halo", "pointwise", "prologue"};
  return join_text("sm80_", tensor_core_name_of(type), "_", rows, "x", columns, "x",
                   row_bytes / size_of(type), "_", kFeeds[int(feed)],
                   teams > 1 ? join_text("_split", teams) : "");
}

std::vector<Variant> variants_of(const Instance& instance) {
  std::vector<Variant> variants;
  const int stage_bytes = (instance.rows + instance.columns) * instance.row_bytes;
  const int threads = most_threads(instance.feed, instance.thread_sums(), false);
  for (const int teams : {1, 2, 4, 8})
    if (teams * instance.threads() <= threads && 2 * teams * stage_bytes <= 96 << 10)
      variants.push_back({instance, teams});
  return variants;
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  return schedule_within(variant, block, device, {kMostBlocks, 0});
}

std::optional<Schedule> schedule_within(const Variant& variant, const Block& block,
                                        const Device& device, Room room) {
  const ConvProblem problem = whole_sum(block);
  if (!accepts(variant, problem)) return {};
  Schedule plan{};
  Params& p = plan.params;
  p.sources[0] = source_of(variant, problem);
  if (const Step* shortcut = shortcut_of(block)) {
    if (!can_gather(shortcut->layer)) return {};
    p.sources[1] = source_of(variant, shortcut->layer);
  }
  p.steps = p.sources[0].steps + p.sources[1].steps;
  p.group_filters = int(problem.group_filters()), p.groups = Divisor(problem.groups);
  p.tiles_per_group = Divisor(ceil_div(p.group_filters, variant.columns));
  p.batch = int(problem.batch), p.transposed = problem.transposed;
  p.area = Divisor(problem.output_area()), p.input_clamp = Clamp(problem.prologue.activation);
  p.residual_read = residual_read_of(problem);

  if (has_sample_residual(problem)) p.residual_repeats = p.area;

  double phases = 1, taps = 1;
  p.rows = p.batch;
  for (const AxisWalk& axis : p.sources[0].axes) {
    p.rows *= axis.positions.value(), phases *= axis.phases.value(), taps *= axis.taps.value();
    p.scatters |= axis.positions.value() != axis.output;
  }
  const int runs = block.makes_norm() || problem.prologue.norm ? p.batch : 1;
  p.run_rows = p.rows / runs, p.run_tiles = Divisor(ceil_div(p.run_rows, variant.rows));
  plan.row_tiles = runs * p.run_tiles.value();
  const double blocks = phases * problem.groups * p.tiles_per_group.value() * plan.row_tiles;
  if (blocks > 1 << 30 ||
      (problem.prologue.norm && 2 * problem.batch * problem.channels > INT32_MAX))
    return {};
  plan.blocks = int(blocks);

  p.skips_taps = phases * taps > problem.taps() && variant.teams == 1 &&
                 p.sources[0].units.value() * kUnitBytes >= variant.row_bytes &&
                 std::ranges::all_of(problem.axes,
                                     [](const Axis& axis) { return axis.kernel >= axis.stride; });
  plan.step_share = p.skips_taps ? problem.taps() / (phases * taps) : 1;
  if (block.makes_norm()) {
    if (variant.teams > 1 || broadcasts_late(problem) || !has_pivots(p.sources[0])) return {};
    p.parts = int(phases) * p.run_tiles.value();
    plan.workspace_bytes = sizeof(PartialSums) * problem.batch * problem.filters * p.parts;
  }

  // Teams are for a grid that leaves the GPU short of warps, and each needs work.
  const int length = p.sources[0].length + p.sources[1].length;
  if (variant.teams > 1 && (plan.blocks > 4 * device.multiprocessors ||
                            2 * length * kUnitBytes <= variant.teams * variant.row_bytes))
    return {};
  return best_layout(variant, problem, device, room, plan);
}

}  // namespace onnxfuse::sm80_gemm

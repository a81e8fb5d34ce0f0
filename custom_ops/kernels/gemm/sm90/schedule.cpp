#include "kernels/gemm/sm90/schedule.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace onnxfuse::sm90 {
namespace {

constexpr int kMaxGateRows = 8;

bool prologue_fits(const ConvProblem& problem) {
  return has_register_prologue(problem) && problem.channels <= 4096;
}

// A product spans 32 bytes, and must not reach into the next group: a zero weight would not hide an
// infinity there. With the group as an axis of its own, TMA fills what follows it with zeros.
bool isolates_groups(const ConvProblem& problem) {
  return problem.groups > 1 && problem.group_channels() * size_of(problem.types.weights) % 32 != 0;
}

bool accepts(const Variant& variant, const ConvProblem& problem) {
  if (problem.transposed && (!problem.scatters() || problem.groups != 1)) return false;
  if (variant.prologue != problem.prologue.any() || (variant.prologue && !prologue_fits(problem)))
    return false;
  // TMA moves multiples of 16 bytes.
  const int size = size_of(problem.types.weights);
  if (problem.group_channels() * size % 16 != 0 || problem.group_filters() * size % 16 != 0 ||
      (isolates_groups(problem) && problem.axes[0] != Axis{}))
    return false;
  return variant.columns == 32 || problem.group_filters() > variant.columns / 2;
}

// With a halo, the walk covers the padded image, neighbouring rows and images sharing their
// padding. Each tap is then a fixed number of positions further on, for every output of a tile.
// At stride 2 that holds for the even taps of a row and for the odd ones, which are two phases.
int64_t walked_with_halo(const Axis& axis) {
  const int64_t reach = (axis.kernel - 1) * axis.dilation;
  if (axis.stride > 1) return axis.output + reach / axis.stride;
  const int64_t trailing_pad = axis.output + reach - axis.input - axis.pad;
  return std::max(axis.output, axis.input + std::max(axis.pad, trailing_pad));
}

// The halo serves the taps of a row, and those of a whole plane if that copies less.
bool plan_halo(const ConvProblem& problem, Schedule& plan) {
  constexpr int kMaxCopyRows = 1024;
  const auto& [depth, height, width] = problem.axes;
  if (width.stride > 2 || (width.stride == 2 && (width.dilation > 1 || width.kernel < 3)))
    return false;
  const int64_t row = plan.copy_rows + (width.kernel - 1) * width.dilation / width.stride;
  const int64_t plane = row + (height.kernel - 1) * height.dilation * walked_with_halo(width);
  const bool planar = width.stride == 1 && height.stride == 1 &&
                      plane <= std::min<int64_t>(row * height.kernel, kMaxCopyRows);
  plan.halo_axes = planar ? 2 : 1, plan.phases = int(width.stride);
  plan.copy_rows = int(planar ? plane : row);
  plan.steps_per_copy = int(width.kernel * (planar ? height.kernel : 1));
  return plan.steps_per_copy > 1 && row <= kMaxCopyRows;
}

bool plan_walk(const Variant& variant, const ConvProblem& problem, Schedule& plan) {
  plan.rank = problem.is_pointwise() ? 0 : 1;
  for (int i = 1; i < 3 && plan.rank > 0; ++i)
    if (problem.axes[2 - i] != Axis{}) plan.rank = i + 1;
  if (plan.isolated_groups) plan.rank = 3;
  plan.copy_rows = variant.tile_rows(), plan.steps_per_copy = plan.phases = 1;
  if (variant.halo && !plan_halo(problem, plan)) return false;
  int64_t pitch = 1;
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = problem.axes[2 - i];
    const int64_t reach = (axis.kernel - 1) * axis.dilation;
    const int64_t walked = i < plan.halo_axes ? walked_with_halo(axis) : axis.output;
    plan.walked[i] = int(walked), pitch *= walked;
    const int64_t last = (walked - 1) * axis.stride - axis.pad;
    plan.walk[i] = {axis.input, -axis.pad, last - (axis.input - 1), axis.stride};
    if (i < plan.rank && !fits_im2col(plan.walk[i], reach, plan.rank)) return false;
  }
  const int64_t tiles =
      ceil_div<int64_t>(pitch * problem.batch, variant.tile_rows()) * plan.tiles_n;
  plan.tiles = int(tiles);
  return std::max(pitch * problem.batch, tiles) < 1 << 30;
}

bool plan_shortcut(const ConvProblem& shortcut, Schedule& plan) {
  const int64_t bytes = shortcut.channels * size_of(shortcut.types.weights);
  if (plan.row_bytes < (shortcut.types.is_quantized() ? 64 : 128) || bytes % 16 != 0) return false;
  if (!walk_beside(shortcut, plan, plan.shortcut_walk)) return false;
  plan.shortcut_copies = int(ceil_div<int64_t>(bytes, plan.row_bytes));
  plan.copies += plan.shortcut_copies, plan.steps += plan.shortcut_copies;
  return true;
}

// Shares `room` bytes between the two rings. No ring is longer than the block can use, which leaves
// room for the next kernel to become resident.
bool plan_rings(int room, int slots, int split, Schedule& plan) {
  const int copies = ceil_div(plan.copies, split);
  const int steps = std::min(copies * plan.steps_per_copy, plan.steps);
  const int turns = ceil_div(plan.tiles, plan.blocks);
  const int useful = int(std::min<int64_t>(int64_t{copies} * turns, kMaxInputStages));
  const int input = plan.input_stage_bytes, weights = plan.weight_stage_bytes;
  const int fewest = std::min(useful, plan.steps_per_copy > 1 ? 2 : 4);
  const int even_blocks = turns == 1 ? plan.blocks : slots / plan.tiles_n * plan.tiles_n;
  plan.resident_weights = steps <= kMaxWeightStages && steps * weights + fewest * input <= room &&
                          even_blocks > 0 && ceil_div(plan.tiles, even_blocks) == turns;
  if (plan.resident_weights) {
    plan.blocks = even_blocks;
    plan.weight_stages = steps;
    plan.input_stages = std::min(useful, (room - steps * weights) / input);
    return true;
  }
  const int balanced = room / (input + plan.steps_per_copy * weights);
  plan.input_stages =
      std::min(useful, plan.halo_axes == 2 ? 2 : std::max(balanced, 2 * plan.halo_axes));
  plan.weight_stages = std::min((room - plan.input_stages * input) / weights, kMaxWeightStages);
  if (turns == 1) plan.weight_stages = std::min(plan.weight_stages, steps);
  // A stage is released one step late, so a ring of one would never move.
  return plan.input_stages >= 2 && plan.weight_stages >= 3;
}

}  // namespace

std::string Variant::name() const {
  constexpr const char* kNames[] = {"solo", "pingpong", "paired"};
  return join_text("sm90_", tensor_core_name_of(type), "_", tile_rows(), "x", columns, "_",
                   kNames[int(consumers)], blocks_per_sm, halo ? "_halo" : "",
                   prologue ? "_prologue" : "", split > 1 ? join_text("_split", split) : "");
}

std::vector<Variant> variants_of(const Instance& instance) {
  using enum Consumers;
  std::vector<std::pair<Consumers, int>> shapes = {{kPingPong, 1}, {kPaired, 1}};
  if (instance.sums() <= 64) shapes.insert(shapes.end(), {{kSolo, 1}, {kSolo, 2}});
  if (instance.is_light()) shapes.insert(shapes.end(), {{kSolo, 3}, {kPingPong, 2}, {kPaired, 2}});
  std::vector<Variant> variants;
  for (const auto& [consumers, blocks_per_sm] : shapes)
    for (const bool halo : {false, true})
      for (const int split : {1, 2, 4, 8}) {
        const bool splits = consumers == kSolo ? blocks_per_sm == 2 && instance.rows == 64
                                               : consumers == kPaired && blocks_per_sm == 1 &&
                                                     instance.sums() == 64 && split <= 4;
        // A wide tile's weights leave no room for the halo and the exchange as well.
        const bool crowded = halo && split > 1 && consumers == kSolo && instance.columns > 64;
        if ((split == 1 || splits) && !crowded && !(halo && instance.prologue))
          variants.push_back({instance, consumers, blocks_per_sm, halo, split});
      }
  return variants;
}

bool walk_beside(const ConvProblem& layer, const Schedule& plan, WalkedAxis (&walk)[2]) {
  for (int i = 0; i < 2; ++i) {
    const Axis& axis = layer.axes[2 - i];
    const int64_t last = (plan.walked[i] - 1) * axis.stride;
    walk[i] = {axis.input, 0, last - (axis.input - 1), axis.stride};
  }
  return fits_im2col(walk[0], 0, 2) && fits_im2col(walk[1], 0, 2);
}

std::optional<Schedule> plan_tiles(const Variant& variant, const Block& block) {
  const ConvProblem& given = block.layer();
  ConvProblem problem = whole_sum(block);
  if (given.transposed)
    for (Axis& axis : problem.axes) axis = {axis.input, axis.input};
  Schedule plan{.isolated_groups = isolates_groups(given)};
  if (plan.isolated_groups) problem.axes[0] = {given.batch, given.batch}, problem.batch = 1;
  plan.tiles_per_group = ceil_div(int(problem.group_filters()), variant.columns);
  plan.tiles_n = plan.tiles_per_group * int(given.transposed ? given.taps() : given.groups);
  if (!plan_walk(variant, problem, plan)) return {};

  const int64_t channel_bytes = problem.group_channels() * size_of(problem.types.weights);
  plan.row_bytes = variant.prologue ? 128 : row_bytes_for(channel_bytes);
  plan.chunks = int(ceil_div<int64_t>(channel_bytes, plan.row_bytes));
  plan.steps = plan.chunks * int(problem.taps());
  plan.copies = plan.steps / plan.steps_per_copy;
  if (const Step* shortcut = shortcut_of(block); shortcut && !plan_shortcut(shortcut->layer, plan))
    return {};
  if (problem.prologue.gate) {
    const int64_t samples = (variant.tile_rows() - 2) / problem.output_area() + 2;
    plan.gate_rows = int(std::min(samples, problem.batch));
    if (plan.gate_rows > kMaxGateRows) return {};
  } else if (variant.prologue) {
    plan.affine_bytes = plan.chunks * 64 * 2 * sizeof(float);
  } else if (problem.types.is_quantized()) {  // each warp's factors, for each sum
    plan.affine_bytes = (1 + rounds_shortcut(block)) * 4 * variant.warpgroups() * variant.columns *
                        2 * sizeof(float);
  }
  plan.input_stage_bytes =
      plan.phases * round_up((plan.copy_rows + plan.gate_rows) * plan.row_bytes, 1024);
  plan.weight_stage_bytes = variant.columns * plan.row_bytes;
  return plan;
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const auto tiling = accepts(variant, block.layer()) ? plan_tiles(variant, block) : std::nullopt;
  if (!tiling) return {};
  Schedule plan = *tiling;
  const ConvProblem problem = whole_sum(block);
  const int64_t channel_bytes = problem.group_channels() * size_of(problem.types.weights);
  const int slots = device.multiprocessors * variant.blocks_per_sm;
  plan.blocks = std::min(plan.tiles, slots);
  if (variant.split > 1) {  // one tile to a cluster
    if (plan.copies < variant.split || int64_t{plan.tiles} * variant.split > slots) return {};
    const int owned_warps = ceil_div(4 * variant.warpgroups(), variant.split);
    plan.exchange_bytes = owned_warps * (variant.split - 1) * variant.sums() * 32 * sizeof(float);
  }
  if (problem.epilogue.residual != Residual::kNone && !problem.residual_broadcast)
    plan.residual_bytes =
        variant.warpgroups() * variant.rows * variant.columns * size_of(problem.types.weights);
  const int fixed = plan.residual_bytes + plan.exchange_bytes + plan.affine_bytes + kBarrierBytes;
  if (!plan_rings(shared_budget(variant, device) - fixed, slots, variant.split, plan)) return {};
  if (problem.types.is_quantized() && plan.resident_weights && plan.row_bytes >= 64 &&
      round_up<int64_t>(channel_bytes, 32) % plan.row_bytes == 0)
    plan.resident_products = plan.row_bytes / 32;
  plan.blocks *= variant.split;
  plan.shared_bytes = fixed + plan.input_stages * plan.input_stage_bytes +
                      plan.weight_stages * plan.weight_stage_bytes;
  return plan;
}

}  // namespace onnxfuse::sm90

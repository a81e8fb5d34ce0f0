#include <algorithm>

#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/device/sm90/shared_layout.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

bool expansion_fits(const ConvProblem& expansion) {
  return expansion.is_pointwise() && expansion.channels % 8 == 0 && expansion.channels <= 512 &&
         CommonEpilogue(expansion.epilogue).applies_to_pairs();
}

bool accepts(const Variant& variant, const Block& block) {
  const ConvProblem& problem = block.layer();
  const bool expands = variant.form == Form::kExpanded;
  const int64_t group = problem.group_channels(), dilation = problem.axes[2].dilation;
  for (const Axis& axis : {problem.axes[1], problem.axes[2]})
    if (axis.kernel != variant.size || axis.stride != variant.stride || axis.dilation != dilation)
      return false;
  if (dilation > 1 && (dilation > 8 || variant.stride > 1)) return false;
  if (problem.filters != problem.channels && (group > 1 || block.size() > 1)) return false;
  if (expands && !expansion_fits(expansion_of(block).layer)) return false;
  if (variant.form == Form::kRectified && problem.prologue.activation.kind != ActivationKind::kRelu)
    return false;
  return problem.channels % 8 == 0 &&
         (variant.form == Form::kWide ? group == 16 : 8 % group == 0) &&
         (variant.channels == (expands ? 32 : 16) || problem.filters > variant.channels / 2);
}

// These two lay out shared memory for `stages`, up to the barriers, and return its size.
int plan_plain(const Variant& variant, Schedule& plan) {
  Params& p = plan.params;
  p.row_bytes = plan.channels * 2;
  p.copy_bytes = p.box_pixels * p.row_bytes;
  p.stage_bytes = round_up(p.copy_bytes, 1024);
  p.staging_bytes = round_up(16 * variant.rows * p.row_bytes, 1024);
  p.staging_offset = p.stages * p.stage_bytes;
  return p.staging_offset + p.stages * p.staging_bytes;
}

// The last product reads up to 63 pixels past the input, from what follows it, for nothing.
int plan_expansion(const Variant& variant, const Block& block, Schedule& plan) {
  const ConvProblem &problem = block.layer(), &expansion = expansion_of(block).layer;
  Params& p = plan.params;
  Expand& e = p.expand;
  const int bytes = int(expansion.channels) * 2, groups = plan.channels / 32;
  e.row_bytes = bytes <= 32 ? 32 : round_up(bytes, 64) % 128 ? 64 : 128;
  e.chunks = ceil_div(bytes, e.row_bytes), e.products = ceil_div(bytes, 32);
  e.input_chunk_bytes = round_up(p.box_pixels * e.row_bytes, 1024);
  e.weight_chunk_bytes = plan.channels * e.row_bytes;
  e.input_chunk_step = (e.input_chunk_bytes - e.row_bytes) / 16;
  e.weight_chunk_step = (e.weight_chunk_bytes - e.row_bytes) / 16;
  e.epilogue = CommonEpilogue(expansion.epilogue);
  const auto& [depth, height, width] = problem.axes;
  e.height = int(height.input),
  e.padded_height = reach(int(height.output), variant.size, variant.stride) - p.pad_top;
  e.width = int(width.input),
  e.padded_width = reach(int(width.output), variant.size, variant.stride) - p.pad_left;
  p.copy_bytes = e.chunks * p.box_pixels * e.row_bytes;
  p.stage_bytes = e.chunks * e.input_chunk_bytes, p.staging_bytes = 16 * variant.rows * 64;
  e.weights_offset = p.stages * p.stage_bytes;
  e.planes_offset = e.weights_offset + e.chunks * e.weight_chunk_bytes;
  p.staging_offset = e.planes_offset + groups * round_up(p.box_pixels, 64) * 64;
  e.bias_offset = p.staging_offset + groups * p.staging_bytes;
  return e.bias_offset + plan.channels * int(sizeof(float));
}

}  // namespace

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  if (!accepts(variant, block)) return {};
  Schedule plan{};
  Params& p = plan.params;
  const bool expands = variant.form == Form::kExpanded;
  const int dilation = int(problem.axes[2].dilation), filters = int(problem.filters);
  const int width = ceil_div(int(problem.axes[2].output), dilation);
  const int height = ceil_div(int(problem.axes[1].output), dilation);
  p.dilation = Divisor(dilation), p.multiplier = Divisor(filters / problem.channels);
  p.batch = int(problem.batch), p.group_channels = int(problem.group_channels());
  p.pad_top = int(problem.axes[1].pad), p.pad_left = int(problem.axes[2].pad);
  // Stacked strips read more margin, so they have to save a tenth of the tiles.
  p.stacked = expands ? variant.stacked
                      : 1.1 * ceil_div(width, 8) * ceil_div(p.batch, 2) <
                            1.0 * ceil_div(width, 16) * p.batch;
  p.box_width = reach(16 >> p.stacked, variant.size, variant.stride);
  p.box_height = reach(variant.rows, variant.size, variant.stride);
  p.box_pixels = (p.box_width * p.box_height) << p.stacked;
  const int slabs = ceil_div(filters, variant.channels);
  plan.channels = expands ? round_up(ceil_div(filters, slabs), 32) : variant.channels;
  p.slabs = Divisor(slabs);
  p.tiles_x = Divisor(dilation * ceil_div(width, 16 >> p.stacked));
  p.tiles_y = Divisor(dilation * ceil_div(height, variant.rows));
  if (1.0 * p.tiles_x.value() * p.tiles_y.value() * p.batch > 1 << 30) return {};
  p.tiles = plan.tiles_per_sample() * ceil_div(p.batch, 1 << p.stacked);

  const auto with_stages = [&](int stages) {
    p.stages = stages;
    p.barriers_offset = expands ? plan_expansion(variant, block, plan) : plan_plain(variant, plan);
    plan.shared_bytes = round_up(p.barriers_offset + 5 * kBytesPerBarrier, 128);
    plan.blocks_per_sm = std::min(warpgroups_per_sm(variant.size) * 32 / plan.channels,
                                  device.blocks_that_fit(plan.shared_bytes));
    const int per_slab = std::max(1, device.multiprocessors * plan.blocks_per_sm / slabs);
    p.tile_step = ceil_div(p.tiles, ceil_div(p.tiles, per_slab));
    plan.blocks = p.tile_step * slabs;
    return plan.blocks_per_sm;
  };
  // One stage serves where every tile has a resident block of its own. An expansion frees its stage
  // half way through a tile, so it takes a second only if that costs no block.
  const int resident = with_stages(1);
  if (p.tile_step < p.tiles && with_stages(2) < resident && expands) with_stages(1);
  if (plan.blocks_per_sm == 0) return {};
  if (block.main_index() == block.size() - 1) return plan;
  plan.gate = sm90_excite::schedule(block, plan.tiles_per_sample(), device);
  if (!plan.gate) return {};
  plan.workspace_bytes = problem.batch * plan.tiles_per_sample() * problem.filters * sizeof(float);
  return plan;
}

}  // namespace onnxfuse::sm90_depthwise

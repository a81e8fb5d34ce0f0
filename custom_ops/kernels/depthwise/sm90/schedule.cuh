// How the tensor-core depthwise kernels divide one problem: tiles, shared memory and blocks.
#pragma once

#include <optional>

#include "kernels/depthwise/sm90/params.cuh"

namespace onnxfuse::sm90_depthwise {

struct Variant : Instance {
  int channels;  // the most in one block's slab
};

struct Schedule {
  Params params;  // without buffers
  int channels;   // of a slab
  int blocks, blocks_per_sm, shared_bytes;

  int tiles_per_sample() const { return params.tiles_x.value() * params.tiles_y.value(); }
};

inline bool accepts(const Variant& variant, const ConvProblem& problem) {
  const int64_t group = problem.group_channels(), narrow = problem.expansion.channels;
  const int64_t dilation = problem.axes[2].dilation;
  for (const Axis& axis : {problem.axes[1], problem.axes[2]})
    if (axis.kernel != variant.size || axis.stride != variant.stride || axis.dilation != dilation)
      return false;
  if (dilation > 1 && (dilation > 8 || variant.stride > 1 || problem.stages())) return false;
  if (problem.filters != problem.channels && (group > 1 || problem.stages())) return false;
  const CommonEpilogue epilogue(problem.epilogue), expansion({problem.expansion.activation});
  if ((variant.form == Form::kExpanded) != (narrow > 0) || narrow % 8 != 0 || narrow > 512 ||
      (problem.stages() &&
       (!epilogue.applies() || epilogue.adds() || !expansion.applies_to_pairs())))
    return false;
  const bool rectifies = variant.form == Form::kRectified;
  const Prologue relu{.activation = {ActivationKind::kRelu}};
  if (rectifies ? problem.prologue != relu || problem.stages() : problem.prologue.any())
    return false;
  return problem.type == variant.type && problem.input_type == variant.type &&
         !problem.channels_first_input && !problem.transposed && problem.aligned &&
         problem.has_32_bit_indices() && problem.axes[0] == Axis{} && problem.channels % 8 == 0 &&
         (variant.form == Form::kWide ? group == 16 : 8 % group == 0) &&
         (variant.channels == (narrow ? 32 : 16) || problem.filters > variant.channels / 2);
}

// These two lay out shared memory for `stages`, up to the barriers, and return its size.
inline int plan_plain(const Variant& variant, Schedule& plan) {
  Params& p = plan.params;
  p.row_bytes = plan.channels * 2;
  p.copy_bytes = p.box_pixels * p.row_bytes;
  p.stage_bytes = round_up(p.copy_bytes, 1024);
  p.staging_bytes = round_up(16 * variant.rows * p.row_bytes, 1024);
  p.staging_offset = p.stages * p.stage_bytes;
  return p.staging_offset + p.stages * p.staging_bytes;
}

// The last product reads up to 63 pixels past the input, from what follows it, for nothing.
inline int plan_expansion(const Variant& variant, const ConvProblem& problem, Schedule& plan) {
  Params& p = plan.params;
  Expand& e = p.expand;
  const int bytes = int(problem.expansion.channels) * 2, groups = plan.channels / 32;
  e.row_bytes = bytes <= 32 ? 32 : round_up(bytes, 64) % 128 ? 64 : 128;
  e.chunks = ceil_div(bytes, e.row_bytes), e.products = ceil_div(bytes, 32);
  e.input_chunk_bytes = round_up(p.box_pixels * e.row_bytes, 1024);
  e.weight_chunk_bytes = plan.channels * e.row_bytes;
  e.input_chunk_step = (e.input_chunk_bytes - e.row_bytes) / 16;
  e.weight_chunk_step = (e.weight_chunk_bytes - e.row_bytes) / 16;
  e.epilogue = CommonEpilogue({problem.expansion.activation});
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

inline std::optional<Schedule> schedule(const Variant& variant, const ConvProblem& problem,
                                        const Device& device) {
  if (!accepts(variant, problem)) return {};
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
    p.barriers_offset =
        expands ? plan_expansion(variant, problem, plan) : plan_plain(variant, plan);
    plan.shared_bytes = round_up(p.barriers_offset + 5 * int(sizeof(Barrier)), 128);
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
  return plan;
}

}  // namespace onnxfuse::sm90_depthwise

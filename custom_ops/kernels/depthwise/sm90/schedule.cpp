#include <algorithm>

#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/device/sm90/shared_layout.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

// These two lay out shared memory for `stages`, up to the barriers, and return its size.
int plan_plain(const Variant& variant, Schedule& plan) {
  Params& p = plan.params;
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
  e.borders = borders_of(problem);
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
  const auto tiling = divide(variant, variant.channels, block);
  if (!tiling) return {};
  Schedule plan{};
  Params& p = plan.params;
  const bool expands = variant.form == Form::kExpanded;
  static_cast<Tiling&>(p) = *tiling;
  plan.channels = p.row_bytes / 2;

  const auto with_stages = [&](int stages) {
    p.stages = stages;
    p.barriers_offset = expands ? plan_expansion(variant, block, plan) : plan_plain(variant, plan);
    plan.shared_bytes = round_up(p.barriers_offset + 5 * kBytesPerBarrier, 128);
    plan.blocks_per_sm = std::min(warpgroups_per_sm(variant.size) * 32 / plan.channels,
                                  device.blocks_that_fit(plan.shared_bytes));
    plan.blocks = share_out(p, device.multiprocessors * plan.blocks_per_sm);
    return plan.blocks_per_sm;
  };
  // One stage serves where every tile has a resident block of its own. An expansion frees its stage
  // half way through a tile, so it takes a second only if that costs no block.
  const int resident = with_stages(1);
  if (p.tile_step < p.tiles && with_stages(2) < resident && expands) with_stages(1);
  if (plan.blocks_per_sm == 0) return {};
  if (!has_gate(block)) return plan;
  plan.gate = sm90_excite::schedule(block, p.tiles_per_sample(), device);
  if (!plan.gate) return {};
  plan.workspace_bytes = plan.gate->sum_bytes();
  return plan;
}

}  // namespace onnxfuse::sm90_depthwise

#include "kernels/chain/sm90/schedule.hpp"

namespace onnxfuse::sm90_chain {
namespace {

using namespace chain;

constexpr int kFewestWeightStages = 3, kAmpleWeightStages = 5;

// A stage is released one step late, and the body holds all of its stages at once. Beyond that the
// inputs get enough for the next tile's first to land while this tile ends.
bool plan_rings(int room, Schedule& plan) {
  const Layers& layers = plan.form.layers;
  const int steps = plan.steps + plan.form.body_steps() + plan.form.tail_steps();
  const int copies = plan.copies + layers.held_pieces + layers.far_tail_pieces;
  const int input = plan.input_stage_bytes, weights = plan.weight_stage_bytes;
  const int turns = ceil_div(plan.tiles, plan.blocks);
  const int fewest = std::max(layers.held_pieces, std::min(copies, 2));
  const int ahead = plan.copies ? std::min(plan.copies, plan.halo_axes == 2 ? 2 : 4)
                                : std::max(layers.held_pieces, 2);
  const int wanted = std::max(
      fewest, std::min({layers.held_pieces + layers.far_tail_pieces + ahead,
                        copies * std::min(turns, sm90::kMaxInputStages), sm90::kMaxInputStages}));
  plan.resident_weights =
      steps <= sm90::kMaxWeightStages && steps * weights + wanted * input <= room;
  if (plan.resident_weights) {
    plan.input_stages = wanted, plan.weight_stages = steps;
    return true;
  }
  plan.input_stages = std::clamp((room - kAmpleWeightStages * weights) / input, fewest, wanted);
  plan.weight_stages =
      std::min((room - plan.input_stages * input) / weights, sm90::kMaxWeightStages);
  return plan.weight_stages >= kFewestWeightStages;
}

}  // namespace

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const std::optional<Form> form =
      form_of(block, kWidths, {variant.head_columns, variant.tail_columns});
  if (!form) return {};
  Step walked = form->walked();
  if (!form->head) walked.layer.filters = std::min<int64_t>(walked.layer.filters, kPiece);
  const auto tiling = sm90::plan_tiles(variant.of_head(), Block(walked.layer));
  if (!tiling) return {};
  Schedule plan{*tiling, *form, walked};
  const auto can_walk = [&](const Terms& terms) {
    WalkedAxis walk[2];
    return sm90::walk_beside(terms.layer, plan, walk);
  };
  if (!std::ranges::all_of(form->body.far, can_walk) ||
      (form->tail && !std::ranges::all_of(form->tail->far, can_walk)))
    return {};

  const Layers& layers = form->layers;
  const int size = size_of(variant.type), piece_bytes = variant.rows() * kPiece * size;
  if (!form->head) plan.copies = plan.steps = plan.input_stage_bytes = plan.weight_stage_bytes = 0;
  if (layers.held_pieces + layers.far_tail_pieces)
    plan.input_stage_bytes = std::max(plan.input_stage_bytes, piece_bytes);
  plan.weight_stage_bytes = std::max(plan.weight_stage_bytes,
                                     (form->tail ? variant.tail_columns : kPiece) * kPiece * size);
  plan.residual_bytes = piece_bytes, plan.exchange_bytes = layers.head.pieces * piece_bytes;
  plan.affine_bytes = form->factor_pieces() * factor_bytes(size);
  plan.blocks = std::min(plan.tiles, device.multiprocessors);
  const int fixed =
      plan.residual_bytes + plan.exchange_bytes + plan.affine_bytes + sm90::kBarrierBytes;
  if (!plan_rings(device.shared_bytes_per_block - fixed, plan)) return {};
  plan.shared_bytes = fixed + plan.input_stages * plan.input_stage_bytes +
                      plan.weight_stages * plan.weight_stage_bytes;
  return plan;
}

}  // namespace onnxfuse::sm90_chain

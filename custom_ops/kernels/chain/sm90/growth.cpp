// The host side of growth.hpp: its schedule, and then its launch.
#include "kernels/chain/sm90/growth.hpp"

#include "kernels/device/launch.hpp"
#include "kernels/gemm/sm90/launch.hpp"
#include "ops/chain.hpp"

namespace onnxfuse::sm90_chain::growth {
namespace {

using chain::kPiece;

constexpr int kRowBytes = 128, kAffineBytes = 2 * kPiece * sizeof(float);
constexpr int kHeadInputBytes = 48 << 10, kStreamedHeadStages = 8, kFewestHeadStages = 5;
constexpr int kFewestTailStages = 3;

bool suits(const Variant& variant, const ConvProblem& head, const ConvProblem& tail,
           int64_t offset) {
  const auto holds = [&](const chain::Widths& widths) {
    return widths.head >= head.filters && widths.tail >= tail.filters;
  };
  const chain::Widths own{variant.head_columns, variant.tail_columns};
  return holds(own) && *std::ranges::find_if(kWidths, holds) == own && offset >= 0 &&
         offset + head.filters == tail.channels && tail.axes[0] == Axis{} &&
         has_register_prologue(tail) &&
         (head.channels | head.filters | offset | tail.filters) % 8 == 0;
}

int bytes_of(const sm90::Schedule& plan) {
  return plan.input_stages * plan.input_stage_bytes + plan.weight_stages * plan.weight_stage_bytes +
         plan.exchange_bytes + plan.affine_bytes + sm90::kBarrierBytes;
}

// Neither ring is longer than the block can use. Returns whether both are long enough.
bool plan_tail(int room, int turns, sm90::Schedule& tail) {
  const int input = tail.input_stage_bytes, weights = tail.weight_stage_bytes;
  const int useful = std::clamp((tail.steps - 1) * turns, 1, sm90::kMaxInputStages);
  const int fewest = std::min(useful, kFewestTailStages);
  room -= tail.exchange_bytes + tail.affine_bytes + sm90::kBarrierBytes;
  tail.weight_stages =
      tail.steps * weights + fewest * input <= room ? tail.steps : room / (input + weights);
  tail.input_stages = std::min(useful, (room - tail.weight_stages * weights) / input);
  tail.resident_weights = tail.weight_stages == tail.steps;
  return tail.weight_stages >= std::min(tail.steps, kFewestTailStages);
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem &first = block.steps[0].layer, &second = block.layer();
  if (!suits(variant, first, second, block.main().offset)) return {};
  const auto tiling = sm90::plan_tiles(variant.of_head(), Block(first));
  if (WalkedAxis walk[2]; !tiling || !sm90::walk_beside(second, *tiling, walk)) return {};
  Schedule plan{*tiling, *tiling};
  auto &head = plan.head, &tail = plan.tail;
  head.blocks = tail.blocks = std::min(head.tiles, device.multiprocessors);
  const int turns = ceil_div(head.tiles, head.blocks);
  head.input_stages = std::min({std::max(kHeadInputBytes / head.input_stage_bytes, 2),
                                head.copies * std::min(turns, 2) + (turns > 1 && head.copies == 1),
                                sm90::kMaxInputStages});
  tail.steps = int(ceil_div<int64_t>(block.main().offset, kPiece)) + 1, tail.row_bytes = kRowBytes;
  tail.exchange_bytes = tail.input_stage_bytes = variant.rows() * kRowBytes;
  tail.weight_stage_bytes = variant.tail_columns * kRowBytes;
  tail.affine_bytes = tail.steps * kAffineBytes;
  for (const int stages : {sm90::kMaxWeightStages, kStreamedHeadStages, kFewestHeadStages}) {
    head.weight_stages = std::min(head.steps, stages);
    head.resident_weights = head.weight_stages == head.steps;
    plan.tail_offset = round_up(bytes_of(head), 1024);
    if (!plan_tail(device.shared_bytes_per_block - plan.tail_offset, turns, tail)) continue;
    plan.shared_bytes = plan.tail_offset + bytes_of(tail);
    return plan;
  }
  return {};
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const std::vector<Link> links = links_of(block);
  const Step& tail = links[1].block.main();
  const int64_t offset = links[1].offset;
  const bool backwards = !last_launch_went_backwards;
  Params p{head_params(variant, plan.head, links[0].block.main(), backwards)};
  p.head.constant_weights = block.has_constant_weights();
  sm90::Rings& rings = p.tail = p.head;
  rings = sm90::rings_of(variant.of_head(), plan.tail);
  rings.warpgroups = p.head.warpgroups, rings.partners = p.head.partners;
  p.tail.copies = p.tail.main_copies = 0, p.tail.group_channels = int(tail.layer.channels);
  p.tail.out = OutputStage(tail.layer, tail.buffers);
  p.tail.prefetches[0] = sm90::prefetch_of(plan.tail, tail);
  sm90::set_prologue(tail, p.tail);
  p.tail_offset = plan.tail_offset, p.far_channels = int(offset);
  if (offset)
    p.far = far_of(variant, plan.head, chain::terms_of(tail, 0, offset), variant.tail_columns);
  p.near_weights =
      weight_map(chain::terms_of(tail, offset, tail.layer.channels), variant.tail_columns);
  launch(variant.kernel(p.head.needs(false) | p.tail.needs(true)),
         {dim3(plan.head.blocks), dim3(128 * (2 * variant.warpgroups + 1)), plan.shared_bytes, 1,
          backwards},
         queue.device, queue.stream, p);
}

}  // namespace

void add_variants(KernelTable& table, const Instance& instance) {
  using enum Feature;
  const auto& [type, head_columns, tail_columns, kernel] = instance;
  const Features plain =
      kCommonEpilogue | Features{on_tensor_cores(type), kVariableWeights, kInputRange};
  const Pattern pattern = {{plain | kPlanarWindow},
                           {plain | Features{kInputAffine, kInputActivation}, {.input = 1}}};
  for (int pairs = 1; pairs <= most_pairs(tail_columns); ++pairs)
    for (const bool halo : {false, true}) {
      const Variant variant{{{type, head_columns, tail_columns}, pairs, halo}, kernel};
      table.add({variant.name() + "_growth", kNeeds, {pattern}}, variant,
                KernelFunctions{schedule, estimate, run});
    }
}

}  // namespace onnxfuse::sm90_chain::growth

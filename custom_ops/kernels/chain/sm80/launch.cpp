// The host side of the portable kernel for chains: its schedule, and then its launch.
#include "kernels/device/launch.hpp"

#include "kernels/chain/sm80/schedule.hpp"

namespace onnxfuse::sm80_chain {
namespace {

using chain::kPiece, chain::Terms;

constexpr int kStageCounts[] = {4, 3, 2};

Weights weights_of(const Terms& terms, int first_channel) {
  const int run = sm80_gemm::kUnitBytes / size_of(terms.layer.types.weights);
  return {terms.weights, int(terms.filter_length / run), first_channel / run,
          int(terms.layer.channels / run)};
}

Far far_of(const Terms& terms) {
  const int run = sm80_gemm::kUnitBytes / size_of(terms.layer.types.weights);
  const auto& [depth, height, width] = terms.layer.axes;
  return {terms.input,
          terms.pieces(),
          int(terms.layer.channels / run),
          int(terms.layer.input_pitch() / run),
          int(height.input),
          int(width.input),
          {int(width.stride), int(height.stride)}};
}

void run(const Variant& variant, Schedule& plan, const Block&, const Queue& queue) {
  const auto& [head, tail, body, layers] = plan.form;
  Params p{.head = plan.head.params,
           .halo = variant.halo,
           .layers = layers,
           .held_pieces = plan.held_pieces,
           .stages = plan.stages,
           .ring_offset = plan.ring_offset,
           .slots_offset = plan.slots_offset,
           .factors_offset = plan.factors_offset};
  const auto add_steps = [&](const Terms& terms, int first_channel) {
    for (int channel = first_channel; channel < terms.layer.channels; channel += kPiece)
      p.body_weights[p.body_steps++] = weights_of(terms, channel);
  };
  Far* far = p.far;
  for (const Terms& terms : body.far) *far++ = far_of(terms), add_steps(terms, 0);
  if (head) {
    sm80_gemm::connect(p.head.sources[0], head->step.buffers);
    p.head.group_filters = layers.head.out.filters;
    add_steps(*body.near, -(layers.head.first_read % kPiece));
  }
  if (tail) {
    p.tail_weights = weights_of(*tail->near, -layers.body.first_read);
    for (const Terms& terms : tail->far)
      *far++ = far_of(terms), p.far_tail_weights = weights_of(terms, 0);
  }
  launch(variant.function,
         {.grid = dim3(plan.head.blocks),
          .block = dim3(32 * kWarps),
          .shared_bytes = plan.shared_bytes,
          .backwards = sm80_gemm::choose_direction(plan.head.row_tiles, p.head)},
         queue.device, queue.stream, p);
}

}  // namespace

// Resident blocks come first, as far as the grid has them, and then more stages.
std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const std::optional<chain::Form> form =
      chain::form_of(block, kWidths, {variant.head_columns, variant.tail_columns});
  if (!form) return {};
  const chain::Layers& layers = form->layers;
  const bool turing = family_of(device) == Family::kSm75;
  const int size = size_of(variant.type), piece_bytes = kRows * kPiece * size;
  const int slot_bytes = kPiece * kPiece * size;
  const int beside = piece_bytes + form->factor_pieces() * chain::factor_bytes(size);
  Schedule plan{.form = *form,
                .held_pieces = layers.held_pieces + layers.far_tail_pieces + layers.head.pieces};
  plan.ring_offset = plan.held_pieces * piece_bytes;
  const auto fitting = [&](int stages) {
    return device.blocks_that_fit(plan.ring_offset + stages * slot_bytes + beside);
  };

  ConvProblem walked = form->walked().layer;
  walked.filters = variant.head_columns, walked.epilogue = {};
  const int most = std::min(most_threads(variant.tail_columns, turing) / (32 * kWarps), fitting(2));
  const auto head = sm80_gemm::schedule_within(variant.of_head(), Block(walked), device,
                                               {most, form->head ? beside : 0});
  if (!head) return {};
  plan.head = *head, plan.resident = head->resident;
  plan.stages = *std::ranges::find_if(kStageCounts, [&](int stages) {
    return fitting(stages) >= plan.resident && (!turing || stages == 2);
  });
  plan.slots_offset =
      std::max(plan.ring_offset + plan.stages * slot_bytes, form->head ? head->shared_bytes : 0);
  plan.factors_offset = plan.slots_offset + piece_bytes;
  plan.shared_bytes = plan.slots_offset + beside;
  return plan;
}

void add_variants(KernelTable& table, const Instance& instance) {
  for (const bool halo : {false, true})
    table.add({chain::name_of("sm80", instance.type, kRows,
                              {instance.head_columns, instance.tail_columns}, halo),
               {mma_for(instance.type)},
               chain::patterns_of(instance.type)},
              Variant{instance, halo}, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::sm80_chain

// The host side of Hopper's kernel for chains: a schedule and buffers become a launch.
#include "kernels/gemm/sm90/launch.hpp"

#include "kernels/chain/sm90/schedule.hpp"
#include "kernels/device/launch.hpp"

namespace onnxfuse::sm90_chain {
namespace {

using chain::kPiece, chain::Terms;

void run(const Variant& variant, Schedule& plan, const Block&, const Queue& queue) {
  const auto& [head, tail, body, layers] = plan.form;
  const bool backwards = !last_launch_went_backwards;
  Params p{head_params(variant, plan, plan.walked_step, backwards), layers};
  p.head.constant_weights = layers.constant_weights;
  p.prefetches[0] = sm90::prefetch_of(plan, body.step);
  if (body.near) p.body_weights = weight_map(*body.near, kPiece);
  for (size_t i = 0; i < body.far.size(); ++i)
    p.body_far[i] = far_of(variant, plan, body.far[i], kPiece);
  if (tail) {
    p.prefetches[1] = sm90::prefetch_of(plan, tail->step);
    p.tail_weights = weight_map(*tail->near, variant.tail_columns);
    for (const Terms& terms : tail->far)
      p.tail_far = far_of(variant, plan, terms, variant.tail_columns);
  }
  Repertoire needed = knows::kClamps;
  for (const chain::Layer* layer : {&layers.head, &layers.body, &layers.tail})
    if (layer->pieces)
      needed |= variant.type == DataType::kInt8 ? layer->bytes.needs() : layer->out.needs();
  launch(variant.versions(needed),
         {dim3(plan.blocks), dim3(128 * (variant.warpgroups + 1)), plan.shared_bytes, 1, backwards},
         queue.device, queue.stream, p);
}

}  // namespace

CUtensorMap weight_map(const Terms& terms, int columns) {
  return sm90::weight_map(terms.layer, terms.weights, terms.filter_length, columns, kPiece);
}

Far far_of(const Variant& variant, const sm90::Schedule& plan, const Terms& terms, int columns) {
  const ConvProblem& layer = terms.layer;
  WalkedAxis walk[2];
  sm90::walk_beside(layer, plan, walk);
  const Samples samples{layer.batch, layer.input_area() * layer.input_pitch()};
  return {im2col_map(variant.type, terms.input, samples, layer.channels, layer.input_pitch(), walk,
                     kPiece, variant.rows()),
          weight_map(terms, columns),
          terms.pieces(),
          {int(walk[0].step), int(walk[1].step)}};
}

sm90::Params head_params(const Variant& variant, const sm90::Schedule& plan, const Step& step,
                         bool backwards) {
  sm90::Params p =
      sm90::make_params(variant.of_head(), plan, Block(step.layer, step.buffers), backwards);
  if (plan.resident_weights && plan.steps && plan.row_bytes >= 64)
    p.resident_products = plan.row_bytes / 32;
  p.warpgroups = variant.warpgroups, p.partners = variant.warpgroups - 1;
  return p;
}

void add_variants(KernelTable& table, const Instance& instance) {
  const int most = most_warpgroups(instance.head_columns, instance.tail_columns);
  for (int warpgroups = 1; warpgroups <= most; ++warpgroups)
    for (const bool halo : {false, true}) {
      const Variant variant{instance, warpgroups, halo};
      table.add({variant.name(), kNeeds, chain::patterns_of(variant.type)}, variant,
                KernelFunctions{schedule, estimate, run});
    }
}

}  // namespace onnxfuse::sm90_chain

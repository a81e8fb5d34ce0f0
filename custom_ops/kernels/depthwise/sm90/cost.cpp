// The cost models of Hopper's depthwise kernels. See plan/cost.hpp.
#include "plan/cost.hpp"
#include "kernels/depthwise/sm90/band.hpp"
#include "kernels/depthwise/sm90/schedule.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

// The clocks of one warp's instructions for one tile.
double warp_clocks(const Variant& variant, const Schedule& plan, const Block& block) {
  const Params& p = plan.params;
  const int depth = variant.form == Form::kWide ? 2 : 1;
  const Epilogue& epilogue = block.layer().epilogue;
  const double row = 2.0 * variant.size * variant.size * depth + 15.7 +
                     36 * !epilogue.first.is_clamp() + 76 * !epilogue.is_common() +
                     4.2 * plan.gate.has_value();
  const double load = variant.stride == 1 ? 7.5 : variant.form == Form::kExpanded ? 15 : 12;
  const double clocks = 101 + variant.rows * row + load * p.box_height * variant.size * depth;
  if (variant.form != Form::kExpanded) return clocks;
  const Activation& activation = expansion_of(block).layer.epilogue.first;
  const double pass = 40.5 + 45 * !activation.is_clamp() +
                      27 * (activation.kind == ActivationKind::kSilu) + 26.7 * p.expand.products;
  return clocks + 15.5 + ceil_div(p.box_pixels, 64) * pass;
}

double gate_time(const sm90_excite::Params& p) {
  return 3.6 + 1e-5 * p.channels * (0.48 * p.hidden + 12.2 * p.tiles * std::sqrt(p.batch));
}

}  // namespace

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing) {
  const ConvProblem& problem = block.layer();
  const Device& device = pricing.device;
  const Params& p = plan.params;
  const bool expands = variant.form == Form::kExpanded;
  const double turns = ceil_div(p.tiles, p.tile_step),
               resident = ceil_div(plan.blocks, device.multiprocessors);
  const double groups = plan.channels / 32.0, warp = warp_clocks(variant, plan, block);
  const double used = double(problem.filters) / (p.slabs.value() * plan.channels);
  const double arithmetic = resident * turns * groups * warp * (0.88 + 0.12 * used);
  const double copies = resident * turns *
                        (1.14 * p.box_pixels * (expands ? p.expand.chunks : 1) +
                         0.0167 * p.copy_bytes + 58 * variant.rows * (expands ? groups : 1));
  const double chain = turns * (2.1 * warp + 517 + (p.stages == 1 ? 0.0048 * p.copy_bytes : 0));
  const double narrowness = !expands && p.slabs.value() > 1 ? 16.0 / plan.channels : 0;
  const double rereads = expands ? 1.25 : 1.0 * p.box_height / (variant.rows * variant.stride);
  const double memory = cost::memory(block, pricing) * (0.55 + 0.1 * narrowness + 0.2 * rereads);
  const double start = 1.54 + 0.04 * variant.rows + 0.57 * expands +
                       0.29 * (plan.shared_bytes * resident > 114000) +
                       8.6e-4 * resident * groups * variant.size * variant.size;
  const auto smooth_max = [](auto... times) { return std::pow((std::pow(times, 4) + ...), 0.25); };
  return (plan.gate ? gate_time(*plan.gate) : 0) + start +
         smooth_max(smooth_max(arithmetic, copies, chain) / cost::kClocksPerMicrosecond, memory);
}

}  // namespace onnxfuse::sm90_depthwise

namespace onnxfuse::sm90_band {

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing) {
  const ConvProblem& problem = block.layer();
  const Device& device = pricing.device;
  const Params& p = plan.params;
  const double parts = 1 + (p.team_steps - 1.0) / p.strip_steps.value();
  const double rows = p.team_steps * kStepRows + parts * (variant.height - 1);
  const double row =
      71.0 + 16.0 * variant.height * variant.spans + 60.0 * !problem.epilogue.first.is_clamp();
  const double clocks =
      ceil_div(plan.blocks, device.multiprocessors) * rows * teams_of(variant.height) * row;
  return 2.4 + 0.13 * variant.height +
         cost::overlapped(clocks / cost::kClocksPerMicrosecond, 1.1 * cost::memory(block, pricing));
}

}  // namespace onnxfuse::sm90_band

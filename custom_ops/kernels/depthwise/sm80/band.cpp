#include "kernels/depthwise/sm80/band.hpp"

#include <algorithm>

#include "kernels/device/launch.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm80_band {
namespace {

int shared_bytes(const Strips& p) { return kStagesOffset + 2 * p.box_bytes(); }

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const auto strips = divide(variant, block.layer(), [&](const Strips& p) {
    return device.blocks_that_fit(shared_bytes(p)) >= 2;
  });
  if (!strips) return {};
  const ConvProblem problem = as_images(block.layer());
  Params p{*strips};
  p.output_height = int(problem.axes[1].output), p.output_width = int(problem.axes[2].output);
  p.output_pitch = int(problem.output_pitch());
  p.input_row_bytes = int64_t{2} * p.width * p.input_pitch;
  p.output_row_bytes = int64_t{2} * p.output_width * p.output_pitch;
  p.box_columns = Divisor(p.box_width), p.stage_bytes = p.box_bytes();
  const int resident = std::min(teams_of(variant.height), device.blocks_that_fit(shared_bytes(p)));
  const int blocks = share_out(p, device.multiprocessors * resident);
  return Schedule{p, blocks, shared_bytes(p)};
}

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const int teams = ceil_div(plan.blocks, device_of(price).multiprocessors);
  return estimate_time(variant, plan.params, true, teams, block, price);
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  bind(plan.params, block.main().buffers);
  plan.params.output = block.main().buffers.output();
  launch(variant.function, {dim3(plan.blocks), dim3(kThreads), plan.shared_bytes}, queue.device,
         queue.stream, plan.params);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  table.add({"sm80_" + name_of(variant), mma_for(variant.type), {{{features_of(variant)}}}},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::sm80_band

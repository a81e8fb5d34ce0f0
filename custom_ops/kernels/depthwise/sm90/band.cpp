#include "kernels/depthwise/sm90/band.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/device/sm90/tensor_map.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90_band {
namespace {

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const int teams = teams_of(variant.height);
  const auto stage_bytes = [](const Strips& p) {
    return kStagingBytes + round_up(p.box_bytes(), 512);  // the swizzle's period
  };
  const auto shared_bytes = [&](const Strips& p) {
    return teams * (kStages * stage_bytes(p) + kControlBytes);
  };
  const auto strips = divide(variant, block.layer(), [&](const Strips& p) {
    return shared_bytes(p) <= device.shared_bytes_per_block;
  });
  if (!strips) return {};
  Params p{{}, *strips, stage_bytes(*strips), strips->box_bytes()};
  const int blocks = ceil_div(share_out(p, device.multiprocessors * teams), teams);
  return Schedule{p, blocks, shared_bytes(p)};
}

double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& price) {
  const int teams =
      ceil_div(plan.blocks, device_of(price).multiprocessors) * teams_of(variant.height);
  return estimate_time(variant, plan.params, false, teams, block, price);
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const ConvProblem problem = as_images(block.layer());
  const ConvBuffers& buffers = block.main().buffers;
  Params& p = plan.params;
  const auto map = [&](const void* data, int64_t pitch, int64_t width, int64_t height, int box) {
    return tiled_map(problem.types.weights, data,
                     {{problem.channels, 1, kChannels},
                      {width, pitch, box},
                      {height, pitch * width, kStepRows},
                      {problem.batch, pitch * width * height, 1 << p.sample_shift}});
  };
  const auto& [depth, height, width] = problem.axes;
  p.input_map =
      map(buffers.get(Operand::kX), p.input_pitch, width.input, height.input, p.box_width);
  p.output_map = map(buffers.output(), problem.output_pitch(), width.output, height.output,
                     kColumns >> p.sample_shift);
  bind(p, buffers);
  launch(variant.function,
         {dim3(plan.blocks), dim3(128 * (teams_of(variant.height) + 1)), plan.shared_bytes},
         queue.device, queue.stream, p);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  table.add({"sm90_" + name_of(variant),
             {Ability::kMma, Ability::kTma, Ability::kRegisterTrading},
             {{{features_of(variant)}}}},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::sm90_band

// The host side of Hopper's tensor-core depthwise kernels: a schedule and buffers become a launch.
#include <set>

#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/device/sm90/tensor_map.hpp"
#include "kernels/epilogue/features.hpp"

namespace onnxfuse::sm90_depthwise {
namespace {

void describe_tensors(const Variant& variant, const Block& block, Schedule& plan) {
  const ConvProblem& problem = block.layer();
  Params& p = plan.params;
  const auto map = [&](const void* data, TensorAxis channels, int64_t pitch, int64_t width,
                       int64_t height, int box_width, int box_height) {
    return tiled_map(problem.types.weights, data,
                     {channels,
                      {width, pitch, box_width, p.dilation.value()},
                      {height, pitch * width, box_height, p.dilation.value()},
                      {problem.batch, pitch * width * height, 1 << p.stacked}});
  };
  const auto& [depth, height, width] = problem.axes;
  const bool expands = variant.form == Form::kExpanded;
  const Step& first = block.steps.front();
  const int slab = expands ? 32 : plan.channels;
  const TensorAxis read{first.layer.channels, 1, expands ? p.expand.row_bytes / 2 : slab};
  p.input = map(first.buffers.get(Operand::kX), read, first.layer.input_pitch(), width.input,
                height.input, p.box_width, p.box_height);
  p.output = map(block.main().buffers.output(), {problem.filters, 1, slab}, problem.output_pitch(),
                 width.output, height.output, 16 >> p.stacked, variant.rows);
  if (!expands) return;
  p.expand.weights = tiled_map(variant.type, first.buffers.get(Operand::kW),
                               {read, {problem.channels, read.size, plan.channels}});
  p.expand.bias = first.buffers.get<float>(Operand::kB);
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  Params& p = plan.params;
  keep_slabs_together(variant, block.layer(), p, plan.blocks);
  describe_tensors(variant, block, plan);
  bind(p, block, queue);
  const bool expands = variant.form == Form::kExpanded;
  launch(variant.versions(p.out.needs() | (expands ? p.expand.epilogue.needs() : 0)),
         {dim3(plan.blocks), dim3(plan.channels * 4), plan.shared_bytes, 1, p.backwards != 0, true},
         queue.device, queue.stream, p);
  if (plan.gate) sm90_excite::run(*plan.gate, block, queue);
}

Declaration declare(const Variant& variant) {
  // The clusters are the gate's.
  Abilities needs = {Ability::kAsyncCopy, Ability::kMma, Ability::kTma, Ability::kClusters};
  needs.add(Ability::kWgmma, variant.form == Form::kExpanded);
  return {"sm90_" + name_of(variant, variant.channels), needs,
          patterns_of(variant, kGeneralEpilogue)};
}

}  // namespace

void add_variants(KernelTable& table, const Instance& instance) {
  const int most = 32 * warpgroups_per_sm(instance.size);
  for (const int channels :
       instance.form == Form::kExpanded ? std::set{32, 64, 96, most} : std::set{16, 32, 64}) {
    const Variant variant{instance, channels};
    table.add(declare(variant), variant, KernelFunctions{schedule, estimate, run});
  }
}

}  // namespace onnxfuse::sm90_depthwise

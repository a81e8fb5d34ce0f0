// A grouped convolution that the depthwise kernels do not take, and its squeeze-excite gate. The
// best kernel runs the former, and the gate's kernel reads its pixels in place of a tile's sums.
#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/epilogue/features.hpp"
#include "plan/planner.hpp"

namespace onnxfuse::sm90_excite {
namespace {

constexpr int kMostPixels = 1 << 14;

Block convolution_of(const Block& block) { return Block(block.layer(), block.main().buffers); }

std::optional<Gated> schedule_both(const AfterAny&, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  if (problem.groups == 1 || problem.group_channels() <= 8 || problem.filters % 8 ||
      problem.output_area() > kMostPixels)
    return {};
  const auto gate = schedule(block, int(problem.output_area()), device, true);
  if (!gate) return {};
  return Gated{*gate, plan_of_part(convolution_of(block), device).workspace_bytes()};
}

void run_both(const AfterAny&, Gated& plan, const Block& block, const Queue& queue) {
  const Block convolution = convolution_of(block);
  plan_of_part(convolution, queue.device).run(convolution, queue);
  run(plan.gate, block, {queue.device, queue.stream, block.main().buffers.output()});
}

}  // namespace

void add_kernels(KernelTable& table) {
  using enum Feature;
  const Features operands = {on_tensor_cores(DataType::kFloat16), kVariableWeights};
  const Features layer =
      operands | kPlanarWindow | Features{kInputRange, kGroups, kBias, kActivation};
  table.add({"sm90_gate_f16",
             {Ability::kAsyncCopy, Ability::kMma, Ability::kClusters},
             {depthwise::with_gate({{layer}}, operands)}},
            AfterAny{}, KernelFunctions{schedule_both, estimate, run_both});
}

}  // namespace onnxfuse::sm90_excite

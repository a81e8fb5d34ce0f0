#include "kernels/general/dot.hpp"
#include "core/error.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::dot {
namespace {

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device&) {
  const ConvProblem& problem = block.layer();
  if (!problem.is_pointwise() || problem.output_pixels() * problem.filters > 1 << 20) return {};
  const int vector = 16 / size_of(problem.types.weights);
  Schedule plan{.run = problem.aligned && problem.channels % vector == 0 ? vector : 1};
  while (plan.lane_shift < 5 && (variant.depth * plan.run << plan.lane_shift) < problem.channels)
    ++plan.lane_shift;
  return plan;
}

void run(const Variant&, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  const Params p{OutputStage(problem, buffers),
                 buffers.get(Operand::kX),
                 buffers.get(Operand::kW),
                 Divisor(problem.filters),
                 int(problem.output_pixels() * problem.filters),
                 int(problem.channels),
                 plan.lane_shift,
                 problem.constant_weights};
  launch(function_for(problem.types.weights, plan.run > 1),
         {dim3(ceil_div(p.outputs << p.lane_shift, kThreads)), dim3(kThreads)}, queue.device,
         queue.stream, p);
}

}  // namespace

void add_kernels(KernelTable& table) {
  using enum Feature;
  // With one tap, a dilation and a transposition change nothing.
  const Features features = kEveryType | kGeneralEpilogue |
                            Features{kTransposed, kDepth, kDilation, kVariableWeights, kUnaligned};
  for (const int depth : {1, 3, kAtOnce})
    table.add({join_text("dot_", depth), {}, {{{features}}}}, Variant{depth},
              KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::dot

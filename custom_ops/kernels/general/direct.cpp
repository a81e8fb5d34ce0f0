#include <algorithm>

#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/general/direct.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::direct {
namespace {

std::optional<Schedule> schedule(const Variant&, const Block& block, const Device&) {
  const int64_t outputs = block.layer().output_pixels() * block.layer().filters;
  return Schedule{unsigned(std::min<int64_t>(ceil_div<int64_t>(outputs, kThreads), 1 << 20))};
}

void run(const Variant&, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  launch(function_for(problem.types.weights), {dim3(plan.blocks), dim3(kThreads)}, queue.device,
         queue.stream, problem, buffers);
}

}  // namespace

void add_kernels(KernelTable& table) {
  using enum Feature;
  const Features features =
      kEveryType | kUserInput | kByteEnds | kPrologue | kPlanarWindow | kEveryPadding |
      kGeneralEpilogue | kEveryStore |
      Features{kInputRange, kInputNorm, kInputSnake,      kSnake,     kTransposed,
               kGroups,     kDepth,     kVariableWeights, kUnaligned, kHuge};
  const Features quantized = kQuantizedLayer | Features{kRawSums, kUnaligned, kHuge};
  table.add({"direct", {}, {{{features}}, {{quantized}}}}, Variant{},
            KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::direct

#include "kernels/stem/unfold.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "plan/planner.hpp"

namespace onnxfuse::unfold {
namespace {

// Beyond these the GEMMs read the input as it lies, or the other stems are faster.
constexpr int kMaxChannels = 7, kMinWindow = 32, kMinFilters = 32;
constexpr int64_t kMaxMatrixBytes = 1 << 28;

std::optional<Schedule> schedule(const Variant&, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  const int64_t length = problem.taps() * problem.channels, size = size_of(problem.types.weights);
  if (problem.channels > kMaxChannels || length < kMinWindow || length > 1 << 16 ||
      problem.filters < kMinFilters || problem.filters * size % 16 != 0 ||
      !stem::Source::fits(problem))
    return {};
  const bool pads = length * size % 16 != 0;
  ConvProblem product = with_prepared_input(problem);
  for (Axis& axis : product.axes) axis = {axis.output, axis.output};
  product.channels = pads ? round_up(length, 32 / size) : length;
  product.constant_weights &= !pads;
  const int64_t matrix_bytes = extent_of(product, Operand::kX).bytes();
  if (matrix_bytes > kMaxMatrixBytes) return {};
  Schedule plan{product, round_up<size_t>(matrix_bytes, 256),
                round_up<size_t>(pads * extent_of(product, Operand::kW).bytes(), 256)};
  plan.workspace_bytes = plan.matrix_bytes + plan.weight_bytes +
                         plan_of_part(Block(product), device).workspace_bytes();
  return plan;
}

void run(const Variant&, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  char* const weights = static_cast<char*>(queue.workspace) + plan.matrix_bytes;
  Params p{.source = stem::Source(problem),
           .weights = buffers.get(Operand::kW),
           .matrix = queue.workspace,
           .padded_weights = weights,
           .channels = Divisor(problem.channels),
           .length = int(problem.taps() * problem.channels),
           .pitch = int(plan.product.channels),
           .pixels = int(problem.output_pixels()),
           .filters = plan.weight_bytes ? int(problem.filters) : 0};
  p.source.data = buffers.get(Operand::kX), p.pixel_blocks = ceil_div(p.pixels, kRows);
  for (int i = 0; i < 3; ++i) p.outputs[i] = Divisor(problem.axes[i].output);
  const int warps = ceil_div(p.pitch / 2, 32), parts = ceil_div(warps, kThreads / 32);
  launch(
      function_for(problem.types.weights),
      {dim3(p.pixel_blocks + ceil_div(p.filters, kRows), parts), dim3(32 * ceil_div(warps, parts))},
      queue.device, queue.stream, p);

  ConvBuffers operands = buffers;
  operands[Operand::kX] = p.matrix;
  if (plan.weight_bytes) operands[Operand::kW] = weights;
  const Block product(plan.product, operands);
  plan_of_part(product, queue.device)
      .run(product, {queue.device, queue.stream, weights + plan.weight_bytes});
}

}  // namespace

void add_kernels(KernelTable& table) {
  const Features features = kEveryType | kUserInput | kPlanarWindow | kEveryPadding |
                            kGeneralEpilogue | Features{Feature::kDepth, Feature::kVariableWeights};
  table.add({"unfold", {}, {{{features}}}}, Variant{}, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::unfold

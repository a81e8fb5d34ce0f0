#include "plan/blocks.hpp"

#include <algorithm>

namespace onnxfuse {
namespace {

// A 1x1 convolution on 1x1 maps, with the block's types and guarantees.
ConvProblem dense(const ConvProblem& block, int64_t channels, int64_t filters,
                  const Activation& activation = {}) {
  return {.type = block.type,
          .input_type = block.type,
          .allow_tf32 = block.allow_tf32,
          .constant_weights = block.constant_weights,
          .aligned = block.aligned,
          .batch = block.batch,
          .channels = channels,
          .filters = filters,
          .epilogue = {.first = activation}};
}

// Runs a part into new scratch memory, which it returns.
void* run_to_scratch(const ConvProblem& part, ConvBuffers buffers, PartRunner& runner) {
  buffers.output = runner.scratch(part.output_pixels() * part.filters * size_of(part.type));
  runner.run(part, buffers);
  return buffers.output;
}

ConvBuffers operands(const void* input, const DenseLayer& layer) {
  return {.input = input, .weights = layer.weights, .epilogue = {.bias = layer.bias}};
}

void expand_apart(ConvProblem problem, ConvBuffers buffers, PartRunner& runner) {
  ConvProblem part =
      dense(problem, problem.expansion.channels, problem.channels, problem.expansion.activation);
  for (int i = 0; i < 3; ++i) part.axes[i].input = part.axes[i].output = problem.axes[i].input;
  part.input_gap = problem.input_gap;
  buffers.input = run_to_scratch(part, operands(buffers.input, buffers.expand), runner);
  problem.expansion = {}, problem.input_gap = 0;
  runner.run(problem, buffers);
}

void shortcut_apart(ConvProblem problem, ConvBuffers buffers, PartRunner& runner) {
  buffers.epilogue.residual =
      run_to_scratch(shortcut_alone(problem),
                     operands(buffers.shortcut_input, {buffers.shortcut_weights}), runner);
  problem.shortcut = {}, problem.epilogue.residual = Residual::kAdd;
  runner.run(problem, buffers);
}

void pool_apart(ConvProblem problem, const ConvBuffers& buffers, PartRunner& runner) {
  Pool pool{problem.type, PoolMode::kMax, problem.batch, problem.filters};
  std::ranges::transform(problem.pool, pool.axes, [](const Axis& axis) {
    return PoolAxis{int(axis.input),  int(axis.output),   int(axis.kernel),
                    int(axis.stride), int(axis.dilation), int(axis.pad)};
  });
  std::ranges::fill(problem.pool, Axis{});
  pool.input = run_to_scratch(problem, buffers, runner), pool.output = buffers.output;
  runner.run(pool);
}

void excite_apart(ConvProblem problem, const ConvBuffers& buffers, PartRunner& runner) {
  const auto [hidden, first, second] = problem.excitation;
  problem.excitation = {};
  runner.run(problem, buffers);
  void* means = runner.scratch(problem.batch * problem.filters * size_of(problem.type));
  runner.run(GlobalPool{problem.type, PoolMode::kAverage, problem.batch, problem.output_area(),
                        problem.filters, buffers.output, means});
  const void* squeezed = run_to_scratch(dense(problem, problem.filters, hidden, first),
                                        operands(means, buffers.squeeze), runner);
  ConvBuffers last = operands(squeezed, buffers.excite);
  last.output = buffers.gate_output;
  runner.run(dense(problem, hidden, problem.filters, second), last);
}

}  // namespace

ConvProblem shortcut_alone(const ConvProblem& problem) {
  ConvProblem part = dense(problem, problem.shortcut.channels, problem.filters);
  std::ranges::copy(problem.shortcut.axes, part.axes);
  return part;
}

void run_apart(const ConvProblem& problem, const ConvBuffers& buffers, PartRunner& runner) {
  const int stages = problem.stages();
  if (stages & kExpansion) return expand_apart(problem, buffers, runner);
  if (stages & kShortcut) return shortcut_apart(problem, buffers, runner);
  if (stages & kMaxPool) return pool_apart(problem, buffers, runner);
  excite_apart(problem, buffers, runner);
}

}  // namespace onnxfuse

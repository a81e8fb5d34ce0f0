#include "kernels/depthwise/gate.hpp"

#include "ops/block.hpp"

namespace onnxfuse::excitation {

std::optional<Gate> gate_of(const Block& block, int tiles) {
  const ConvProblem &problem = block.layer(), &squeeze = block.steps.end()[-2].layer;
  const int64_t hidden = squeeze.filters;
  const Activation &first = squeeze.epilogue.first,
                   &second = block.steps.back().layer.epilogue.first;
  if (problem.filters > 1 << 14 || hidden > 1 << 12 || first.kind == ActivationKind::kPRelu ||
      second.kind == ActivationKind::kPRelu)
    return {};
  Gate p{.first = first,
         .second = second,
         .inverse_area = float(1.0 / problem.output_area()),
         .constant_weights = block.has_constant_weights(),
         .batch = int(problem.batch),
         .channels = int(problem.filters),
         .hidden = int(hidden),
         .tiles = tiles};
  p.depth = round_up(p.hidden, 16);
  return p;
}

void share_out(Gate& p, int threads) {
  p.quads = Divisor(p.slice / 4), p.hidden_pairs = Divisor(p.depth / 2);
  while (p.lane_shift < 5 && 4 << p.lane_shift < p.tiles &&
         p.samples * p.slice / 2 << p.lane_shift <= threads)
    ++p.lane_shift;
}

void bind(Gate& p, const Block& block, const void* sums) {
  const auto layer = [](const Step& step) {
    return DenseLayer{step.buffers.get(Operand::kW), step.buffers.get<float>(Operand::kB)};
  };
  p.sums = static_cast<const float*>(sums), p.gate = block.steps.back().buffers.output();
  p.squeeze = layer(block.steps.end()[-2]), p.excite = layer(block.steps.back());
}

}  // namespace onnxfuse::excitation

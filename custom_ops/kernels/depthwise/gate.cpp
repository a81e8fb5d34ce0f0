#include "kernels/depthwise/gate.hpp"

#include <algorithm>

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

void lay_out(Gate& p, int parts, bool overlaid) {
  p.lane_shift = 0;
  p.quads = Divisor(p.slice / 4), p.hidden_pairs = Divisor(p.depth / 2);
  while (p.lane_shift < 5 && 4 << p.lane_shift < p.tiles &&
         p.samples * p.slice / 2 << p.lane_shift <= kThreads)
    ++p.lane_shift;
  p.squeeze_runs = Divisor(p.slice / 8), p.excite_runs = Divisor(p.depth / p.run());
  const int squeeze_bytes = p.depth * (p.slice + kSkew) * 2;
  p.excite_offset = overlaid ? 0 : squeeze_bytes;
  p.means_offset = std::max(squeeze_bytes, p.excite_offset + p.outputs * (p.depth + kSkew) * 2);
  p.hidden_offset = p.means_offset + kSamples * (p.slice + kSkew) * 2;
  p.parts_offset = p.hidden_offset + kSamples * (p.depth + kSkew) * 2;
  p.bias_offset = p.parts_offset + parts * kSamples * p.depth * 4;
  p.shared_bytes = p.bias_offset + (p.depth + p.outputs) * 4;
}

void bind(Gate& p, const Block& block, const void* sums) {
  const auto layer = [](const Step& step) {
    return DenseLayer{step.buffers.get(Operand::kW), step.buffers.get<float>(Operand::kB)};
  };
  p.sums = static_cast<const float*>(sums), p.gate = block.steps.back().buffers.output();
  p.squeeze = layer(block.steps.end()[-2]), p.excite = layer(block.steps.back());
}

}  // namespace onnxfuse::excitation

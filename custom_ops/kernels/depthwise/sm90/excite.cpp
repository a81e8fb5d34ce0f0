#include <algorithm>

#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/device/launch.hpp"

namespace onnxfuse::sm90_excite {
namespace {

int run_of(const Params& p) { return p.hidden % 8 == 0 ? 8 : p.hidden % 2 == 0 ? 2 : 1; }

}  // namespace

std::optional<Params> schedule(const Block& block, int tiles, const Device& device) {
  const ConvProblem &problem = block.layer(), &squeeze = block.steps.end()[-2].layer;
  const int64_t hidden = squeeze.filters;
  const Activation &first = squeeze.epilogue.first,
                   &second = block.steps.back().layer.epilogue.first;
  if (problem.filters > 1 << 14 || hidden > 1 << 12 || first.kind == ActivationKind::kPRelu ||
      second.kind == ActivationKind::kPRelu)
    return {};
  Params p{.first = first,
           .second = second,
           .inverse_area = float(1.0 / problem.output_area()),
           .constant_weights = block.has_constant_weights(),
           .batch = int(problem.batch),
           .channels = int(problem.filters),
           .hidden = int(hidden),
           .tiles = tiles};
  p.depth = round_up(p.hidden, 16);
  // A cluster's barriers are not free, so it is formed only to share out many weights or sums.
  const int64_t bytes = int64_t{p.channels} * (p.depth + tiles) * 4;
  while (1 << p.cluster_shift < kMaxCluster &&
         bytes >> p.cluster_shift > (p.cluster_shift ? 24 : 48) * 1024)
    ++p.cluster_shift;
  p.slice = round_up(ceil_div(p.channels, 1 << p.cluster_shift), 16);
  p.samples = int(std::min<int64_t>(
      ceil_div<int64_t>(problem.batch << p.cluster_shift, device.multiprocessors / 2), kSamples));
  p.quads = Divisor(p.slice / 4), p.hidden_pairs = Divisor(p.depth / 2);
  while (p.lane_shift < 5 && 4 << p.lane_shift < tiles &&
         p.samples * p.slice / 2 << p.lane_shift <= kThreads)
    ++p.lane_shift;
  p.squeeze_runs = Divisor(p.slice / 8), p.excite_runs = Divisor(p.depth / run_of(p));
  p.excite_offset = p.depth * (p.slice + kSkew) * 2;
  p.means_offset = p.excite_offset + p.slice * (p.depth + kSkew) * 2;
  p.hidden_offset = p.means_offset + kSamples * (p.slice + kSkew) * 2;
  p.parts_offset = p.hidden_offset + kSamples * (p.depth + kSkew) * 2;
  p.bias_offset = p.parts_offset + kSamples * p.depth * 4;
  p.shared_bytes = p.bias_offset + (p.depth + p.slice) * 4;
  if (p.shared_bytes > device.shared_bytes_per_block) return {};
  return p;
}

void run(Params p, const Block& block, const Queue& queue) {
  const auto layer = [](const Step& step) {
    return DenseLayer{step.buffers.get(Operand::kW), step.buffers.get<float>(Operand::kB)};
  };
  p.sums = static_cast<const float*>(queue.workspace), p.gate = block.steps.back().buffers.output();
  p.squeeze = layer(block.steps.end()[-2]), p.excite = layer(block.steps.back());
  const int blocks = ceil_div(p.batch, p.samples) << p.cluster_shift;
  launch(function_for(block.layer().types.weights, run_of(p)),
         {dim3(blocks), dim3(kThreads), p.shared_bytes, 1 << p.cluster_shift,
          last_launch_went_backwards},
         queue.device, queue.stream, p);
}

}  // namespace onnxfuse::sm90_excite

#include <algorithm>

#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/device/launch.hpp"

namespace onnxfuse::sm90_excite {

std::optional<Params> schedule(const Block& block, int tiles, const Device& device) {
  const auto gate = gate_of(block, tiles);
  if (!gate) return {};
  Params p{*gate};
  // A cluster's barriers are not free, so it is formed only to share out many weights or sums.
  const int64_t bytes = int64_t{p.channels} * (p.depth + tiles) * 4;
  while (1 << p.cluster_shift < kMaxCluster &&
         bytes >> p.cluster_shift > (p.cluster_shift ? 24 : 48) * 1024)
    ++p.cluster_shift;
  p.slice = p.outputs = round_up(ceil_div(p.channels, 1 << p.cluster_shift), 16);
  p.samples = int(std::min<int64_t>(
      ceil_div<int64_t>(int64_t{p.batch} << p.cluster_shift, device.multiprocessors / 2),
      kSamples));
  share_out(p, kThreads);
  p.squeeze_runs = Divisor(p.slice / 8), p.excite_runs = Divisor(p.depth / p.run());
  p.excite_offset = p.depth * (p.slice + kSkew) * 2;
  p.means_offset = p.excite_offset + p.slice * (p.depth + kSkew) * 2;
  p.hidden_offset = p.means_offset + kSamples * (p.slice + kSkew) * 2;
  p.parts_offset = p.hidden_offset + kSamples * (p.depth + kSkew) * 2;
  p.bias_offset = p.parts_offset + kSamples * p.depth * 4;
  p.shared_bytes = p.bias_offset + (p.depth + p.outputs) * 4;
  if (p.shared_bytes > device.shared_bytes_per_block) return {};
  return p;
}

void run(Params p, const Block& block, const Queue& queue) {
  bind(p, block, queue.workspace);
  const int blocks = ceil_div(p.batch, p.samples) << p.cluster_shift;
  launch(function_for(block.layer().types.weights, p.run()),
         {dim3(blocks), dim3(kThreads), p.shared_bytes, 1 << p.cluster_shift,
          last_launch_went_backwards},
         queue.device, queue.stream, p);
}

}  // namespace onnxfuse::sm90_excite

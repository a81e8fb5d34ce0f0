#include <algorithm>

#include "kernels/depthwise/sm80/schedule.hpp"
#include "kernels/device/launch.hpp"

namespace onnxfuse::sm80_excite {

std::optional<Params> schedule(const Block& block, int tiles, const Device& device) {
  const auto gate = gate_of(block, tiles);
  if (!gate || gate->hidden > kMostRows) return {};
  Params p{*gate};
  const int slices = ceil_div(p.channels, kMostRows);
  p.slice = round_up(p.channels, 16), p.outputs = round_up(ceil_div(p.channels, slices), 16);
  p.slices = Divisor(ceil_div(p.channels, p.outputs));
  // A multiprocessor holds one block, which takes several samples only if it has to.
  p.samples = std::min(ceil_div(p.batch, std::max(1, device.multiprocessors / slices)), kSamples);
  p.row_warps = Divisor(p.depth / 16);
  p.part_channels =
      round_up(ceil_div(p.channels, std::min(kMostRows / p.depth, kMostParts)), kUnit);
  p.parts = ceil_div(p.channels, p.part_channels);
  share_out(p, kThreads);
  p.hidden_offset = p.samples * (p.slice + kSkew) * 2;
  p.parts_offset = p.hidden_offset + p.samples * (p.depth + kSkew) * 2;
  p.bias_offset = p.parts_offset + p.parts * kSamples * p.depth * 4;
  p.shared_bytes = p.bias_offset + (p.depth + p.outputs) * 4;
  if (p.shared_bytes > device.shared_bytes_per_block) return {};
  return p;
}

void run(Params p, const Block& block, const Queue& queue) {
  bind(p, block, queue.workspace);
  launch(function_for(block.layer().types.weights, p.run()),
         {dim3(p.blocks()), dim3(kThreads), p.shared_bytes, 1, last_launch_went_backwards},
         queue.device, queue.stream, p);
}

}  // namespace onnxfuse::sm80_excite

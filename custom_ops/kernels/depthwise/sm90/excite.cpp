#include <algorithm>
#include <utility>

#include "kernels/depthwise/sm90/schedule.hpp"
#include "kernels/device/launch.hpp"

namespace onnxfuse::sm90_excite {
namespace {

constexpr int kMostPhases = 16;

// Shares out the work for `samples`, and lays out shared memory.
void lay_out(Params& p) {
  for (p.pair_shift = 0; 2 << p.pair_shift < p.samples;) ++p.pair_shift;
  p.means = Divisor(p.samples * p.quads.value());
  p.phases = std::min(
      {ceil_div(p.tiles, tiles_at_once(p.reads_pixels)), kThreads / p.means.value(), kMostPhases});
  const int row_warps = std::min(p.depth / 16, kWarps);
  const int most_parts = std::min(kWarps / row_warps, kMostParts >> p.cluster_shift);
  p.row_warps = Divisor(row_warps);
  p.part_channels = round_up(ceil_div(p.slice, most_parts), 2 * kStep);
  p.parts = ceil_div(p.slice, p.part_channels);
  p.shared_bytes = p.depth * (p.slice + kSkew) * 2;
  const auto take = [&](int bytes) {
    return std::exchange(p.shared_bytes, p.shared_bytes + bytes);
  };
  p.excite_offset = take(p.slice * (p.depth + kSkew) * 2);
  p.means_offset = take((p.slice + kSkew) * 4 << p.pair_shift);
  p.hidden_offset = take((p.depth + kSkew) * 4 << p.pair_shift);
  p.phases_offset = take(p.phases > 1 ? p.phases * p.means.value() * 16 : 0);
  p.parts_offset = take(p.parts * p.depth * 8 << (p.cluster_shift + p.pair_shift));
  p.bias_offset = take((p.depth + p.outputs) * 4);
  p.counter_offset = take(16);
}

}  // namespace

std::optional<Params> schedule(const Block& block, int tiles, const Device& device,
                               bool reads_pixels) {
  const auto gate = gate_of(block, tiles);
  if (!gate || gate->hidden > kThreads) return {};
  Params p{*gate, reads_pixels};
  p.depth = round_up(p.hidden, kStep);
  // A cluster's exchange is not free, so it is formed only to share out many weights or sums.
  const int64_t bytes = int64_t{p.channels} * (gate->depth + tiles) * 4;
  while (1 << p.cluster_shift < kMaxCluster &&
         bytes >> p.cluster_shift > (p.cluster_shift ? 24 : 48) * 1024)
    ++p.cluster_shift;
  p.slice = p.outputs = round_up(ceil_div(p.channels, 1 << p.cluster_shift), kStep);
  p.quads = Divisor(p.slice / 4);
  p.squeeze_runs = Divisor(p.slice / 8), p.excite_runs = Divisor(p.depth / p.run());
  // Half of the multiprocessors are enough for sums, but not for pixels.
  const int used = reads_pixels ? device.multiprocessors * 3 / 4 : device.multiprocessors / 2;
  const int64_t wanted = ceil_div<int64_t>(int64_t{p.batch} << p.cluster_shift, used);
  p.samples = int(std::min<int64_t>({wanted, kSamples, kThreads / p.quads.value()}));
  for (; p.samples > 0; p.samples /= 2) {
    lay_out(p);
    if (p.shared_bytes <= device.shared_bytes_per_block) return p;
  }
  return {};
}

void run(Params p, const Block& block, const Queue& queue) {
  bind(p, block, queue.workspace);
  const int blocks = ceil_div(p.batch, p.samples) << p.cluster_shift;
  launch(function_for(block.layer().types.weights, p.run(), p.reads_pixels),
         {dim3(blocks), dim3(kThreads), p.shared_bytes, 1 << p.cluster_shift,
          last_launch_went_backwards, true},
         queue.device, queue.stream, p);
}

}  // namespace onnxfuse::sm90_excite

#include <algorithm>

#include "kernels/depthwise/sm80/schedule.hpp"
#include "kernels/device/launch.hpp"

namespace onnxfuse::sm80_excite {
namespace {

size_t sum_bytes(const Params& p) { return sizeof(float) * p.batch * p.tiles * p.channels; }

// A block takes several samples only where there would be more blocks than multiprocessors.
void set_slices(Params& p, int slices, const Device& device) {
  p.outputs = round_up(ceil_div(p.channels, slices), 16);
  p.slices = Divisor(ceil_div(p.channels, p.outputs));
  p.samples = int(std::min<int64_t>(
      ceil_div<int64_t>(int64_t{p.batch} * p.slices.value(), device.multiprocessors), kSamples));
}

void plan_one_launch(Params& p, const Device& device) {
  // Every block repeats the first layer, so no more of them than give each warp 16 outputs.
  set_slices(p, std::clamp(device.multiprocessors / p.batch, 1, ceil_div(p.channels, kWarps * 16)),
             device);
  p.excites = true, p.slice = round_up(p.channels, 16), p.parts = 1;
  while (2 * p.parts * p.depth <= kWarps * 16 && p.parts * 64 < p.slice) p.parts *= 2;
  p.part_channels = round_up(ceil_div(p.slice, p.parts), 16);
  lay_out(p, p.parts, false);
}

void plan_two_launches(Params& p, const Device& device) {
  set_slices(p, std::min(ceil_div(p.channels, 64), kMostParts), device);
  p.excites = false, p.slice = p.part_channels = p.outputs, p.parts = p.slices.value();
  lay_out(p, 0, true);
}

}  // namespace

std::optional<Params> schedule(const Block& block, int tiles, const Device& device) {
  const auto gate = gate_of(block, tiles);
  if (!gate) return {};
  Params p{*gate};
  p.squeezes = true;
  plan_one_launch(p, device);
  if (p.shared_bytes > device.shared_bytes_per_block) plan_two_launches(p, device);
  if (p.shared_bytes > device.shared_bytes_per_block) return {};
  return p;
}

size_t workspace_bytes(const Params& p) {
  return sum_bytes(p) + (p.excites ? 0 : sizeof(float) * p.groups() * p.parts * kSamples * p.depth);
}

void run(Params p, const Block& block, const Queue& queue) {
  bind(p, block, queue.workspace);
  p.shared_parts = reinterpret_cast<float*>(static_cast<char*>(queue.workspace) + sum_bytes(p));
  const auto start = [&] {
    launch(function_for(block.layer().types.weights),
           {dim3(p.groups() * p.slices.value()), dim3(kThreads), p.shared_bytes, 1,
            last_launch_went_backwards},
           queue.device, queue.stream, p);
  };
  start();
  if (p.excites) return;
  p.squeezes = false, p.excites = true;
  start();
}

}  // namespace onnxfuse::sm80_excite

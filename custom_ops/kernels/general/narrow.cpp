#include <algorithm>

#include "core/error.hpp"
#include "kernels/device/launch.hpp"
#include "kernels/epilogue/features.hpp"
#include "kernels/general/narrow.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::narrow {
namespace {

// The most input pixels from the first corner of `rows` consecutive outputs to the last.
int64_t widest_reach(const Axis& height, const Axis& width, int rows) {
  const auto most = [&](int64_t period, int64_t jump) {
    return jump * (jump > 0 ? ceil_div<int64_t>(rows - 1, period) : (rows - 1) / period);
  };
  return (rows - 1) * width.stride +
         most(width.output, height.stride * width.input - width.output * width.stride) +
         most(width.output * height.output,
              (height.input - height.output * height.stride) * width.input);
}

AxisWalk walk(const Axis& axis) {
  return {Divisor(axis.output), Divisor(axis.kernel), Divisor(axis.dilation),
          int(axis.input),      int(axis.stride),     int(axis.pad)};
}

bool accepts(const Variant& variant, const ConvProblem& problem) {
  const auto& [depth, height, width] = problem.axes;
  if (problem.group_channels() * size_of(variant.type) % 16 != 0 ||
      problem.group_filters() * (problem.transposed ? problem.taps() : 1) > 4 * kMaxColumns)
    return false;
  if (problem.transposed) return problem.scatters();
  // Corners must rise from each output to the next, and the taps' bits leave one spare.
  for (const Axis& axis : {height, width})
    if ((axis.output - 1) * axis.stride >= axis.input ||
        (axis.pad + axis.kernel * axis.dilation + axis.stride) * width.input >= 1 << 28)
      return false;
  return height.kernel + width.kernel < 32;
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const ConvProblem& problem = block.layer();
  if (!accepts(variant, problem)) return {};
  Params p{};
  Axis height = problem.axes[1], width = problem.axes[2];
  if (problem.transposed) {
    p.spread_y = Divisor(height.kernel), p.spread_x = Divisor(width.kernel);
    height = {height.input, height.input}, width = {width.input, width.input};
  }
  p.columns = int(problem.group_filters()) * p.spread_y.value() * p.spread_x.value();
  p.column_tiles = Divisor(ceil_div(p.columns, kMaxColumns));
  p.tile_columns = round_up(ceil_div(p.columns, p.column_tiles.value()), 8);

  const int64_t pixel_units = problem.group_channels() * size_of(variant.type) / 16;
  const int64_t units = pixel_units * height.kernel * width.kernel;
  const int64_t span =
      widest_reach(height, width, variant.rows) + (width.kernel - 1) * width.dilation + 1;
  const int64_t band = std::min(span, width.input * height.dilation);
  const int64_t slots = span + (height.kernel - 1) * band;
  const int64_t pixels = problem.batch * height.output * width.output;
  if (std::max(units, slots) > 1 << 13 || pixel_units > kThreads) return {};

  p.y = walk(height), p.x = walk(width), p.band = int(band), p.bands_apart = band == span;
  p.pixels = int(pixels), p.input_pixels = int(problem.input_pixels());
  p.input_pitch = int(problem.input_pitch()), p.constant_weights = problem.constant_weights;
  p.aligned_output = problem.group_filters() * size_of(variant.type) % 16 == 0;
  p.groups = Divisor(problem.groups), p.group_filters = Divisor(problem.group_filters());
  p.pixel_units = Divisor(pixel_units), p.units = int(units), p.steps = ceil_div(p.units, 2);
  p.weights_offset = sizeof(Header) + 2 * p.steps * sizeof(Tap);
  p.weight_pitch = (2 * p.steps + 1) * 16;
  p.slots_offset = p.weights_offset + p.tile_columns * p.weight_pitch;
  p.slot_pitch = int(pixel_units | 1) * 16;
  p.staging_offset = p.slots_offset + int(slots) * p.slot_pitch;
  const int bytes = p.staging_offset + variant.rows * staging_pitch(p.tile_columns) * sizeof(float);
  const int resident = std::min(blocks_per_sm(variant.rows), device.blocks_that_fit(bytes));
  if (resident == 0) return {};
  const int slabs = p.groups.value() * p.column_tiles.value();
  p.tiles = ceil_div(p.pixels, variant.rows);
  p.tile_step =
      ceil_div(p.tiles, ceil_div(p.tiles, std::max(1, device.multiprocessors * resident / slabs)));
  return Schedule{p, int(slots), p.tile_step * slabs, bytes};
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  Params& p = plan.params;
  p.out = OutputStage(problem, buffers), p.input = buffers.get(Operand::kX),
  p.weights = buffers.get(Operand::kW);
  p.backwards = !last_launch_went_backwards;
  launch(variant.versions(p.aligned_output ? portable_needs(p.out.needs(), queue.device)
                                           : knows::kAll),
         {dim3(plan.blocks), dim3(kThreads), plan.shared_bytes, 1, p.backwards != 0, true},
         queue.device, queue.stream, p);
}

}  // namespace

void add_variant(KernelTable& table, const Variant& variant) {
  using enum Feature;
  const Features features =
      kPlanarWindow | kGeneralEpilogue |
      Features{on_tensor_cores(variant.type), kInputRange, kTransposed, kGroups, kVariableWeights};
  table.add({join_text("narrow_", tensor_core_name_of(variant.type), "_", variant.rows),
             mma_for(variant.type),
             {{{features}}}},
            variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::narrow

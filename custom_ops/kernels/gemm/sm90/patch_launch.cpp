// The host side of the patch kernel: a schedule and buffers become a launch.
#include <algorithm>

#include "kernels/device/launch.hpp"
#include "kernels/device/sm90/shared_layout.hpp"
#include "kernels/gemm/sm90/launch.hpp"
#include "kernels/gemm/sm90/patch_schedule.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90::patch {
namespace {

// In units of 16 bytes, as descriptors count.
int offset_in_box(const Schedule& plan, const int (&at)[3]) {
  return ((at[2] * plan.box[1] + at[1]) * plan.box[0] + at[0]) * plan.row_bytes / 16;
}

// The bits of a block's number are its place along the axes, so a consumer's blocks lie from its
// first as the tile's first blocks lie from the origin.
void describe_blocks(const Variant& variant, const Schedule& plan, Params& p) {
  p.in_line = plan.in_line;
  // Blocks that are stacked along the height take its lines in turn.
  const bool interleaved = plan.stack_axis == 1;
  p.run_step = plan.in_line ? 0 : interleaved ? variant.rows / 64 : 1;
  p.run_pitch = plan.in_line ? 8 : p.run_step * plan.box[0];
  p.input_descriptor = tile_descriptor(plan.row_bytes, p.run_pitch) >> 32;
  for (int number = 0; number < variant.tile_rows() / 64; ++number) {
    Params::Block& block = p.blocks[number];
    for (int i = 0, rest = number; i < 3; rest >>= plan.block_shifts[i++])
      block.origin[i] =
          rest % (1 << plan.block_shifts[i]) * (plan.patch[i] >> plan.block_shifts[i]);
    if (interleaved) block.origin[1] = number;
    block.offset = offset_in_box(plan, block.origin);
  }
}

void describe_taps(const Schedule& plan, Params& p) {
  struct Tap {
    int phase, offset;
  } taps[kMaxTaps] = {};
  int count = 1;
  for (int i = 0, phases = 1; i < 3; ++i) {  // each axis repeats the taps of those before it
    const Walk& walk = plan.walks[i];
    for (int tap = int(walk.axis.kernel) - 1; tap >= 0; --tap) {
      int at[3] = {};
      at[i] = walk.offset_of(tap) - walk.lower;
      const Tap step{walk.phase_of(tap) * phases, offset_in_box(plan, at)};
      for (int j = 0; j < count; ++j)
        taps[tap * count + j] = {taps[j].phase + step.phase, taps[j].offset + step.offset};
    }
    if (i == plan.stack_axis) p.stack_step = count;
    count *= int(walk.axis.kernel), phases *= walk.phases;
  }
  for (int phase = 0, place = 0; phase < plan.phase_count; p.first_taps[++phase] = place)
    for (int tap = 0, offset = 0; tap < count; ++tap) {
      if (taps[tap].phase != phase || (plan.stack_axis && tap / p.stack_step % kStackTaps))
        continue;
      p.tap_steps[place] = taps[tap].offset - offset, p.tap_numbers[place++] = tap;
      offset = taps[tap].offset;
    }
}

Transform transform_of(const Schedule& plan, const Step& step) {
  const auto& [name, wiring, problem, buffers, offset] = step;
  Transform transform{.warps = plan.transform_warps,
                      .changes_values = problem.prologue.any(),
                      .scale = buffers.get<float>(Operand::kInputScale),
                      .shift = buffers.get<float>(Operand::kInputShift),
                      .activation = problem.prologue.activation,
                      .slope = buffers.get<float>(Operand::kInputSlope),
                      .frequency = buffers.get<float>(Operand::kInputFrequency),
                      .clamp = Clamp(problem.prologue.activation),
                      .pad_mode = problem.pad_mode,
                      .box_rows = plan.copy_rows};
  if (problem.prologue.norm) {
    transform.scale = buffers.get<float>(Operand::kInputNorm);
    transform.shift = transform.scale + problem.channels;
    transform.sample_pitch = 2 * int(problem.channels);
  }
  // TMA's zeros are still zeros after most activations.
  const bool keeps_zeros = problem.pad_mode == PadMode::kZeros && !transform.scale &&
                           !transform.shift && activate(transform.activation, 0.f) == 0;
  for (int i = 0; i < 3; ++i) {
    transform.inputs[i] = int(plan.walks[i].axis.input), transform.box[i] = Divisor(plan.box[i]);
    transform.mends_border |= !keeps_zeros && plan.walks[i].widest_pad() > 0;
  }
  return transform;
}

Params make_params(const Variant& variant, const Schedule& plan, const Block& block) {
  const ConvProblem problem = whole_sum(block);
  Params p{rings_of(variant, plan)};
  p.out = OutputStage(problem, block.main().buffers);
  p.items = plan.tiles / plan.tiles_n, p.walkers = plan.walkers;
  p.overlaps = plan.overlaps;
  p.filter_tiles = Divisor(plan.tiles_n), p.phases = Divisor(plan.phase_count);
  for (int i = 0; i < 3; ++i) {
    const Walk& walk = plan.walks[i];
    p.patches[i] = Divisor(plan.patches[i]), p.patch[i] = plan.patch[i], p.lower[i] = walk.lower;
    p.strides[i] = Divisor(walk.phases), p.outputs[i] = int(walk.axis.output);
  }
  p.boxes = plan.boxes, p.box_width = plan.box[0] / plan.boxes;
  p.channels = int(problem.channels), p.chunks = plan.copies, p.side_chunks = plan.shortcut_copies;
  p.last_products = ceil_div(p.channels - (plan.chunks - 1) * p.chunk_channels, 16);
  p.constant_weights = block.has_constant_weights();
  p.input_ring = Divisor(plan.input_stages), p.weight_ring = Divisor(plan.weight_stages);
  p.prefetches_residual = problem.epilogue.residual != Residual::kNone;
  p.slot_bytes = plan.residual_bytes / (4 * variant.warpgroups());
  p.parts = plan.parts, p.items_per_sample = Divisor(plan.items_per_sample);
  p.consumers = Divisor(plan.walkers << (variant.consumers == Consumers::kPingPong));
  p.transform = transform_of(plan, block.main());
  describe_blocks(variant, plan, p);
  describe_taps(plan, p);

  const auto input_map = [&](const Step& step, const int (&sizes)[3]) {
    const auto [width, height, depth] = sizes;
    const int64_t pitch = step.layer.input_pitch();
    return tiled_map(variant.type, step.buffers.get(Operand::kX),
                     {{step.layer.channels, 1, p.chunk_channels},
                      {width, pitch, p.box_width},
                      {height, pitch * width, plan.box[1]},
                      {depth, pitch * width * height, plan.box[2]},
                      {problem.batch, pitch * step.layer.input_area(), 1}});
  };
  if (const Step* shortcut = shortcut_of(block)) {
    p.side_input = input_map(*shortcut, p.outputs);
    p.side_weights = weight_map(variant, plan, *shortcut);
    p.tap_steps[p.first_taps[1]] = offset_in_box(plan, {-p.lower[0], -p.lower[1], -p.lower[2]});
  }
  p.input = input_map(block.main(), p.transform.inputs);
  p.weights = weight_map(variant, plan, block.main());
  p.prefetch = prefetch_of(plan, block.main());
  return p;
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  Params p = make_params(variant, plan, block);
  const Step* norm = norm_of(block);
  // The order of a norm's sums must follow from the problem alone. The layers of a residual block
  // still go opposite ways.
  p.backwards = norm ? p.prefetches_residual : !last_launch_went_backwards;
  if (norm) p.partials = static_cast<PartialSums*>(queue.workspace);
  launch(variant.kernel(p.needs()),
         {dim3(plan.blocks), dim3(plan.threads), plan.shared_bytes, 1, bool(p.backwards)},
         queue.device, queue.stream, p);
  if (norm)
    finish_norm(statistics_of(*norm), {p.partials, plan.parts, 1}, queue.device, queue.stream);
}

Declaration declare(const Variant& variant) {
  using enum Feature;
  Abilities needs = {Ability::kTma, Ability::kWgmma, Ability::kAsyncCopy};
  needs.add(Ability::kRegisterTrading, variant.trades());
  const Features operands = {on_tensor_cores(variant.type), kVariableWeights, kDepth};
  // With an activation before the addition, a shortcut would not be part of the sum.
  Features sum = operands | kPlanarWindow |
                 Features{kInputRange, kBias, kResidual, kActivation2, kOutputRange};
  if (variant.transforms)
    sum = sum | kEveryPadding | Features{kInputAffine, kInputNorm, kInputActivation};
  sum.add(kInputSnake, variant.transforms && !variant.trades());
  const Features layer = sum | Features{kTransposed, kActivation, kBroadcast, kResidualRange};
  std::vector<Pattern> patterns = {{{layer | kShuffle}}, {{layer}, kNormStep}};
  const StepPattern shortcut{operands, {.stored = false}}, main{sum, {.residual = 1}};
  if (!variant.stacks)
    patterns.insert(patterns.end(), {{shortcut, main}, {shortcut, main, kNormStep}});
  return {variant.name(), needs, patterns};
}

}  // namespace

void add_variants(KernelTable& table, const Instance& instance, bool stacks,
                  Versions<Params> versions) {
  const auto add = [&](Consumers consumers, int blocks_per_sm, bool transforms) {
    const Variant variant{
        {instance, consumers, blocks_per_sm, false, 1}, versions, transforms, stacks};
    table.add(declare(variant), variant, KernelFunctions{schedule, estimate, run});
  };
  for (const bool transforms : {false, true}) {
    add(Consumers::kPingPong, 1, transforms);
    if (instance.sums() > 64) add(Consumers::kPaired, 1, transforms);
  }
  if (!trades_registers(instance.sums(), stacks) && instance.rows > 64)
    add(Consumers::kSolo, 2, false);
  if (instance.is_light() && !stacks) add(Consumers::kPingPong, 2, false);
}

}  // namespace onnxfuse::sm90::patch

// The host side of the Hopper implicit-GEMM kernel: a schedule and buffers become a launch.
#include "kernels/gemm/sm90/launch.hpp"

#include <bit>

#include "kernels/device/launch.hpp"
#include "kernels/device/sm90/shared_layout.hpp"
#include "kernels/epilogue/features.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90 {
namespace {

void describe_tensors(const Variant& variant, const Schedule& plan, const Block& block, Params& p) {
  const auto& [name, wiring, problem, buffers, offset] = block.main();
  const DataType type = problem.types.weights;
  const int box = p.chunk_channels;
  const int64_t channels = problem.group_channels();
  const int64_t pitch = problem.input_pitch();
  const std::span walk(plan.walk, plan.rank);
  if (plan.rank == 0)
    p.input = tiled_map(type, buffers.get(Operand::kX),
                        {{problem.channels, 1, box}, {p.pixels, pitch, plan.copy_rows}});
  else if (plan.isolated_groups)
    p.input = im2col_map(type, buffers.get(Operand::kX), {problem.groups, channels}, channels,
                         pitch, walk, box, plan.copy_rows);
  else
    p.input =
        im2col_map(type, buffers.get(Operand::kX), {problem.batch, pitch * problem.input_area()},
                   problem.channels, pitch, walk, box, plan.copy_rows);
  p.weights = weight_map(variant, plan, block.main());
  if (problem.prologue.gate)
    p.side_input =
        tiled_map(type, buffers.get(Operand::kInputGate),
                  {{channels, 1, box}, {problem.batch, channels, plan.gate_rows}}, false);
  if (const Step* shortcut = shortcut_of(block)) {
    const int64_t length = shortcut->layer.channels;
    const Samples samples{problem.batch, shortcut->layer.input_area() * length};
    p.side_input = im2col_map(type, shortcut->buffers.get(Operand::kX), samples, length, length,
                              plan.shortcut_walk, box, variant.tile_rows());
    p.side_weights = weight_map(variant, plan, *shortcut);
  }
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  // The largest tiles take registers from the producers, which must then be a whole warpgroup.
  const int threads = variant.warpgroups() * 128 + (variant.sums() > 64 ? 128 : 64);
  const bool backwards = !last_launch_went_backwards;
  const Params p = make_params(variant, plan, block, backwards);
  // Smaller blocks are worth more where several kernels can wait on one multiprocessor.
  const bool even = variant.split == 1 && variant.blocks_per_sm > 1 &&
                    3 * plan.shared_bytes > queue.device.shared_bytes_per_block;
  launch(variant.versions(variant.type == DataType::kInt8 ? p.bytes.needs()
                                                          : p.needs(variant.prologue)),
         {dim3(plan.blocks), dim3(threads), plan.shared_bytes, variant.split, backwards, even},
         queue.device, queue.stream, p);
}

Declaration declare(const Variant& variant) {
  using enum Feature;
  Abilities needs = {Ability::kAsyncCopy, Ability::kTma, Ability::kWgmma};
  needs.add(Ability::kClusters, variant.split > 1);
  needs.add(Ability::kRegisterTrading, variant.sums() > 64);
  if (variant.type == DataType::kInt8) {
    std::vector<Pattern> patterns = {{{kQuantizedLayer}}};
    if (variant.columns >= 64 && variant.split == 1) patterns.push_back(with_quantized_shortcut());
    return {variant.name(), needs, patterns};
  }
  const Features operands = {on_tensor_cores(variant.type), kVariableWeights};
  const Features sum = operands | kPlanarWindow | Features{kInputRange, kDepth};
  if (variant.prologue) return {variant.name(), needs, {{{sum | kPrologue | kGeneralEpilogue}}}};
  Features alone = sum | kGeneralEpilogue | kGroups;
  alone.add(kSnake, variant.type == DataType::kFloat16);
  alone.add(kTransposed, !variant.halo);
  // With an activation before the addition, the two would no longer be one sum.
  const Pattern with_shortcut = {
      {operands | kStride, {.stored = false}},
      {sum | Features{kBias, kResidual, kActivation2, kUncommonEpilogue, kOutputRange},
       {.residual = 1}}};
  return {variant.name(), needs, {{{alone}}, with_shortcut}};
}

}  // namespace

Params make_params(const Variant& variant, const Schedule& plan, const Block& block,
                   bool backwards) {
  const ConvProblem problem = whole_sum(block);
  const ConvBuffers& buffers = block.main().buffers;
  Params p{rings_of(variant, plan)};
  const int size = size_of(problem.types.weights);
  p.out = OutputStage(problem, buffers), p.bytes = ByteStage(problem, buffers);
  p.halo = variant.halo, p.tile_rows = variant.tile_rows();
  p.split_shift = std::countr_zero(unsigned(variant.split));
  p.tiles = plan.tiles, p.clusters = plan.blocks / variant.split;
  p.copies = plan.copies, p.steps_per_copy = plan.steps_per_copy;
  p.tiles_n = Divisor(plan.tiles_n), p.tiles_per_group = Divisor(plan.tiles_per_group);
  p.main_copies = plan.copies - plan.shortcut_copies;
  p.copies_per_chunk = Divisor(std::max(p.main_copies / plan.chunks, 1));
  p.row_origin = backwards ? (plan.tiles / plan.tiles_n - 1) * p.tile_rows : 0;
  p.row_step = backwards ? -p.tile_rows : p.tile_rows;
  p.group_channels = int(problem.group_channels()), p.group_filters = int(problem.group_filters());
  p.scatters = problem.transposed;
  p.pixels = int(p.scatters ? problem.input_pixels() : problem.output_pixels());
  p.planes = int(problem.batch * problem.axes[0].output);
  p.isolated_groups = plan.isolated_groups;

  p.rank = plan.rank;
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = problem.axes[2 - i];
    p.walked[i] = Divisor(plan.walked[i]),
    p.kernel[i] = Divisor(i < plan.halo_axes ? 1 : axis.kernel);
    p.lower[i] = -int(axis.pad), p.stride[i] = int(axis.stride), p.dilation[i] = int(axis.dilation);
  }
  for (int i = 0; i < 2; ++i) p.shortcut_stride[i] = int(plan.shortcut_walk[i].step);
  if (plan.phases == 2) {  // the taps go from one phase to the other, and then a row further on
    p.odd_phase_offset = plan.input_stage_bytes / 2;
    p.tap_columns = 2, p.tap_step = p.odd_phase_offset / 16;
    p.tap_row_step = plan.row_bytes / 16 - 2 * p.tap_step;
  } else if (variant.halo) {
    p.tap_step = p.dilation[0] * plan.row_bytes / 16;
    p.tap_columns = int(problem.axes[2].kernel);
    if (plan.halo_axes == 2 && problem.axes[1].kernel > 1)
      p.tap_row_step =
          p.dilation[1] * plan.walked[0] * plan.row_bytes / 16 - p.tap_columns * p.tap_step;
  }

  p.last_chunk = (plan.chunks - 1) * p.copies_per_chunk.value();
  p.last_products = ceil_div((p.group_channels - (plan.chunks - 1) * p.chunk_channels) * size, 32);
  p.resident_products = plan.resident_products;
  const auto distance = [](int count, int stages) {
    return RingPosition{count % stages, count / stages % 2};
  };
  p.input_skip = distance(plan.copies, plan.input_stages);
  p.weight_skip = distance(plan.steps, plan.weight_stages);

  p.constant_weights = block.has_constant_weights();
  p.prefetches[0] = prefetch_of(plan, block.main());
  if (const Step* shortcut = shortcut_of(block)) {
    p.prefetches[1] = prefetch_of(plan, *shortcut);
    p.side_bytes = ByteStage(shortcut->layer, shortcut->buffers);
    if (rounds_shortcut(block) || (size == 1 && variant.halo))
      p.leading_copies = plan.shortcut_copies;
    else if (size == 1 && plan.row_bytes == 128)
      p.last_chunk += plan.shortcut_copies;
  }

  set_prologue(block.main(), p);
  describe_tensors(variant, plan, block, p);
  return p;
}

void set_prologue(const Step& step, Params& p) {
  p.input_scale = step.buffers.get<float>(Operand::kInputScale);
  p.input_shift = step.buffers.get<float>(Operand::kInputShift);
  p.input_clamp = Clamp(step.layer.prologue.activation);
  p.gated = step.layer.prologue.gate, p.area = Divisor(step.layer.output_area());
}

Rings rings_of(const Variant& variant, const Schedule& plan) {
  Rings p{};
  p.warpgroups = variant.warpgroups(), p.partners = variant.consumers == Consumers::kPaired;
  p.row_bytes = plan.row_bytes, p.chunk_channels = plan.row_bytes / size_of(variant.type);
  p.descriptor = tile_descriptor(plan.row_bytes) >> 32;
  p.input_stages = plan.input_stages, p.input_stage_bytes = plan.input_stage_bytes;
  p.copy_bytes = plan.phases * (plan.copy_rows + plan.gate_rows) * plan.row_bytes;
  p.weight_stages = plan.weight_stages, p.weight_stage_bytes = plan.weight_stage_bytes;
  p.resident_weights = plan.resident_weights;
  p.weights_offset = plan.input_stages * plan.input_stage_bytes;
  p.residuals_offset = p.weights_offset + plan.weight_stages * plan.weight_stage_bytes;
  p.prefetches_residual = plan.residual_bytes > 0;
  p.exchange_offset = p.residuals_offset + plan.residual_bytes;
  p.affine_offset = p.exchange_offset + plan.exchange_bytes;
  p.barriers_offset = p.affine_offset + plan.affine_bytes;
  return p;
}

// The three middle axes put the filters in the order of Accumulator::column_of.
CUtensorMap weight_map(const ConvProblem& layer, const void* weights, int64_t pitch, int columns,
                       int box_channels) {
  const int run = run_length(size_of(layer.types.weights), columns);
  const int64_t taps = layer.taps();
  return tiled_map(layer.types.weights, weights,
                   {{layer.group_channels(), 1, box_channels},
                    {2, taps * pitch, 2},
                    {layer.filters / run, run * taps * pitch, columns / run},
                    {run / 2, 2 * taps * pitch, run / 2},
                    {taps, pitch, 1}});
}

CUtensorMap weight_map(const Variant& variant, const Schedule& plan, const Step& step) {
  return weight_map(step.layer, step.buffers.get(Operand::kW), step.layer.group_channels(),
                    variant.columns, plan.row_bytes / size_of(variant.type));
}

Prefetch prefetch_of(const Step& step, int blocks) {
  const int64_t bytes = extent_of(step.layer, Operand::kW).bytes() / 16 * 16;
  const int64_t share = round_up<int64_t>(ceil_div<int64_t>(bytes, blocks), 128);
  return {step.buffers.get<char>(Operand::kW), bytes, std::min<int64_t>(share, 1 << 17)};
}

Prefetch prefetch_of(const Schedule& plan, const Step& step) {
  return plan.resident_weights ? Prefetch{} : prefetch_of(step, plan.blocks);
}

void add_variants(KernelTable& table, const Instance& instance) {
  for (const Variant& variant : variants_of(instance))
    table.add(declare(variant), variant, KernelFunctions{schedule, estimate, run});
}

}  // namespace onnxfuse::sm90

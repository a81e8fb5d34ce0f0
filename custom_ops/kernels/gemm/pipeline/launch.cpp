// The host side of the pipelined implicit-GEMM kernel: a schedule and buffers become a launch.
#include "kernels/device/launch.hpp"

#include <utility>

#include "kernels/epilogue/features.hpp"
#include "kernels/gemm/pipeline/schedule.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm80_gemm {
namespace {

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  Params& p = plan.params;
  const ConvBuffers& buffers = block.main().buffers;
  ConvProblem problem = whole_sum(block);
  if (p.residual_read == ResidualRead::kIntoSums) problem.epilogue.residual = Residual::kNone;
  p.out = OutputStage(problem, buffers), p.bytes = ByteStage(problem, buffers);
  if (p.out.join == Residual::kNone && std::exchange(p.out.broadcast, 0))
    p.out.residual_pitch = int(p.out.residual_strides[0]);
  connect(p.sources[0], buffers);
  if (const Step* shortcut = shortcut_of(block)) {
    connect(p.sources[1], shortcut->buffers);
    p.side_bytes = ByteStage(shortcut->layer, shortcut->buffers);
  }
  p.input_scale = buffers.get<float>(Operand::kInputScale);
  p.input_shift = buffers.get<float>(Operand::kInputShift);
  if (problem.prologue.norm) {
    p.input_scale = buffers.get<float>(Operand::kInputNorm);
    p.input_shift = p.input_scale + problem.channels, p.input_run_pitch = 2 * int(problem.channels);
  }
  const Step* norm = norm_of(block);
  if (norm) p.partials = static_cast<PartialSums*>(queue.workspace);
  p.input_gate = problem.prologue.gate ? buffers.get(Operand::kInputGate) : nullptr;
  const bool backwards = choose_direction(plan.row_tiles, p);
  launch(variant.function,
         {.grid = dim3(plan.blocks),
          .block = dim3(variant.threads(), variant.teams),
          .shared_bytes = plan.shared_bytes,
          .backwards = backwards},
         queue.device, queue.stream, p);
  if (norm) finish_norm(statistics_of(*norm), {p.partials, p.parts, 1}, queue.device, queue.stream);
}

Features window_of(const Variant& variant) {
  using enum Feature;
  const bool gathers = variant.feed == Feed::kGather;
  Features window = {kWindow, kDilation, kZeroPadding, kDepth, kGroups};
  window.add(kStride, gathers), window.add(kTransposed, gathers && variant.type != DataType::kInt8);
  return window;
}

Declaration declare(const Variant& variant) {
  using enum Feature;
  const Abilities needs = mma_for(variant.type);
  if (variant.type == DataType::kInt8) {
    Features layer = kQuantizedEpilogue;
    if (variant.feed != Feed::kPointwise) layer = layer | window_of(variant);
    std::vector<Pattern> patterns = {{{layer}}};
    if (keeps_shortcuts(variant.feed, variant.warp_columns, 1) && variant.teams == 1)
      patterns.push_back(with_quantized_shortcut());
    return {variant.name(), needs, patterns};
  }
  const bool general = has_general_epilogue(variant.feed, variant.columns);
  const Features operands = {on_tensor_cores(variant.type), kVariableWeights};
  const Features common =
      operands | kCommonEpilogue | Features{kInputRange, kResidual, kResidualRange, kBroadcast};
  const Features alone = general ? common | kGeneralEpilogue : common;
  if (variant.feed == Feed::kPointwise) return {variant.name(), needs, {{{alone}}}};
  if (variant.feed == Feed::kPrologue)
    return {variant.name(), needs, {{{alone | kPrologue | kInputNorm}}}};

  const bool gathers = variant.feed == Feed::kGather, images = variant.serves_images();
  const Features window = window_of(variant);
  Features layer = alone | window;
  layer.add(kShuffle, images), layer.add(kSnake, images && general);
  std::vector<Pattern> patterns = {{{layer}}};
  if (images) patterns.push_back({{common | window}, kNormStep});
  if (!gathers) return {variant.name(), needs, patterns};

  // With an activation before the addition, the two would no longer be one sum.
  Features joined = operands | kPlanarWindow |
                    Features{kInputRange, kDepth, kBias, kResidual, kActivation2, kOutputRange};
  const StepPattern shortcut = {operands | kStride, {.stored = false}};
  if (images) patterns.push_back({shortcut, {joined, {.residual = 1}}, kNormStep});
  joined.add(kUncommonEpilogue, general);
  patterns.push_back({shortcut, {joined, {.residual = 1}}});
  return {variant.name(), needs, patterns};
}

}  // namespace

void connect(Source& source, const ConvBuffers& buffers) {
  source.input = buffers.get(Operand::kX), source.weights = buffers.get(Operand::kW);
}

bool choose_direction(int row_tiles, Params& p) {
  const bool backwards = !last_launch_went_backwards;
  p.tile_origin = backwards ? row_tiles - 1 : 0, p.tile_step = backwards ? -1 : 1;
  return backwards;
}

void add_variants(KernelTable& table, const Instance& instance) {
  for (const Variant& variant : variants_of(instance))
    table.add(declare(variant), variant, KernelFunctions{schedule, estimate, run});
}

void add_kernels(KernelTable& table) {
  for (auto add : {add_f16, add_pointwise_f16, add_bf16, add_tf32, add_int8}) add(table);
}

}  // namespace onnxfuse::sm80_gemm

// The host side of the pipelined implicit-GEMM kernel: a schedule and buffers become a launch.
#include "kernels/device/launch.hpp"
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
  p.out = OutputStage(problem, buffers);
  const auto connect = [](Source& source, const ConvBuffers& to) {
    source.input = to.get(Operand::kX), source.weights = to.get(Operand::kW);
  };
  connect(p.sources[0], buffers);
  if (const Step* shortcut = shortcut_of(block)) connect(p.sources[1], shortcut->buffers);
  p.input_scale = buffers.get<float>(Operand::kInputScale);
  p.input_shift = buffers.get<float>(Operand::kInputShift);
  p.input_gate = problem.prologue.gate ? buffers.get(Operand::kInputGate) : nullptr;
  const bool backwards = !last_launch_went_backwards;
  p.row_origin = backwards ? (plan.row_tiles - 1) * variant.rows : 0;
  p.row_step = backwards ? -variant.rows : variant.rows;
  launch(variant.function,
         {.grid = dim3(plan.blocks),
          .block = dim3(variant.threads(), variant.teams),
          .shared_bytes = plan.shared_bytes,
          .backwards = backwards},
         queue.device, queue.stream, p);
}

Declaration declare(const Variant& variant) {
  using enum Feature;
  const Abilities needs = mma_for(variant.type);
  const bool general = has_general_epilogue(variant.feed, variant.thread_sums());
  const Features operands = {on_tensor_cores(variant.type), kVariableWeights};
  const Features alone =
      operands | kInputRange |
      (general ? kGeneralEpilogue : kCommonEpilogue | Features{kResidual, kResidualRange});
  if (variant.feed == Feed::kPointwise) return {variant.name(), needs, {{{alone}}}};
  if (variant.feed == Feed::kPrologue) return {variant.name(), needs, {{{alone | kPrologue}}}};
  if (variant.feed == Feed::kHalo)
    return {
        variant.name(), needs, {{{alone | Features{kWindow, kDilation, kZeroPadding, kGroups}}}}};
  // With an activation before the addition, the two would no longer be one sum.
  Features joined = operands | kPlanarWindow |
                    Features{kInputRange, kDepth, kBias, kResidual, kActivation2, kOutputRange};
  joined.add(kUncommonEpilogue, general);
  return {variant.name(),
          needs,
          {{{alone | kPlanarWindow | Features{kDepth, kGroups, kTransposed}}},
           {{operands | kStride, {.stored = false}}, {joined, {.residual = 1}}}}};
}

}  // namespace

void add_variants(KernelTable& table, const Instance& instance) {
  for (const Variant& variant : variants_of(instance))
    table.add(declare(variant), variant, KernelFunctions{schedule, estimate, run});
}

void add_kernels(KernelTable& table) {
  for (auto add : {add_f16, add_bf16, add_tf32}) add(table);
}

}  // namespace onnxfuse::sm80_gemm

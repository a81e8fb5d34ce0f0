// What the implicit-GEMM kernels take in beside their own convolution.
#pragma once

#include "kernels/epilogue/features.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {

// The step ahead of the main one, if the block has one.
inline const Step* shortcut_of(const Block& block) {
  return block.main_index() > 0 ? &block.steps.front() : nullptr;
}

// The step that makes a norm of the result, if the block has one.
inline const Step* norm_of(const Block& block) {
  return block.makes_norm() ? &block.steps.back() : nullptr;
}

// An 8-bit shortcut with scales of its own is rounded to bytes first, and so remains a residual.
inline bool rounds_shortcut(const Block& block) {
  return shortcut_of(block) && shortcut_of(block)->layer.types.output == DataType::kUInt8;
}

// The main step as the kernel sees it: any other shortcut is further terms of the sum.
inline ConvProblem whole_sum(const Block& block) {
  ConvProblem problem = block.layer();
  if (shortcut_of(block) && !rounds_shortcut(block)) problem.epilogue.residual = Residual::kNone;
  return problem;
}

inline Pattern with_quantized_shortcut() {
  using enum Feature;
  return {{{kInt8, kRawSums, kVariableWeights, kBias, kStride}, {.stored = false}},
          {kQuantizedEpilogue | kRawSums | kPlanarWindow, {.residual = 1}}};
}

// A prologue in registers takes either a gate, or a scale and shift with a clamp.
inline bool has_register_prologue(const ConvProblem& problem) {
  const auto& [affine, gate, activation, norm] = problem.prologue;
  if (norm || !problem.is_pointwise() || problem.groups != 1) return false;
  return gate ? !affine && activation.kind == ActivationKind::kIdentity : activation.is_clamp();
}

}  // namespace onnxfuse

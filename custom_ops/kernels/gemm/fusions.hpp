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

// The main step as the kernel sees it: a shortcut is further terms of the sum, and no residual.
// An 8-bit one is rounded to bytes first, and so remains a residual.
inline ConvProblem whole_sum(const Block& block) {
  ConvProblem problem = block.layer();
  if (shortcut_of(block) && !problem.types.is_quantized())
    problem.epilogue.residual = Residual::kNone;
  return problem;
}

inline Pattern with_quantized_shortcut() {
  using enum Feature;
  return {{{kInt8, kVariableWeights, kBias, kStride}, {.stored = false}},
          {kQuantizedEpilogue | kPlanarWindow, {.residual = 1}}};
}

// A prologue in registers takes either a gate, or a scale and shift with a clamp.
inline bool has_register_prologue(const ConvProblem& problem) {
  const auto& [affine, gate, activation, norm] = problem.prologue;
  if (norm || !problem.is_pointwise() || problem.groups != 1) return false;
  return gate ? !affine && activation.kind == ActivationKind::kIdentity : activation.is_clamp();
}

}  // namespace onnxfuse

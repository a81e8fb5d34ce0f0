#include "kernels/epilogue/stage.hpp"
#include "ops/conv_buffers.hpp"

namespace onnxfuse {

CommonEpilogue::CommonEpilogue(const Epilogue& epilogue)
    : applies(epilogue.is_common()), adds(epilogue.residual == Residual::kAdd) {
  using enum ActivationKind;
  const Activation& first = epilogue.first;
  const bool one_clamp = first.is_clamp() && !adds && epilogue.second.kind == kIdentity;
  kind = one_clamp ? kIdentity : first.kind;
  alpha = first.alpha, early = Clamp(first), last = Clamp(one_clamp ? first : epilogue.second);
}

Repertoire CommonEpilogue::needs() const {
  using enum ActivationKind;
  if (!applies) return knows::kAll;
  const Repertoire curve = kind == kIdentity    ? knows::kClamps
                           : kind == kLeakyRelu ? knows::kLeaky
                           : kind == kSilu      ? knows::kSilu
                           : kind == kHardSwish ? knows::kHardSwish
                                                : knows::kRare;
  return curve | (adds ? knows::kResidual : 0);
}

Shuffle::Shuffle(const ConvProblem& problem) : applies(problem.store.phases() > 1) {
  if (!applies) return;
  const int64_t* factors = problem.store.shuffle;
  channels = Divisor(problem.stored_channels());
  width = Divisor(factors[2]), height = Divisor(factors[1]);
  sample_stride = problem.stored_pitch();
  for (int i = 2; i >= 0; --i) {
    filter_strides[i] = int(sample_stride), pixel_strides[i] = int(sample_stride * factors[i]);
    sample_stride *= problem.axes[i].output * factors[i];
  }
}

bool Shuffle::suits(const ConvProblem& problem) {
  const int64_t phases = problem.store.phases();
  if (phases == 1) return true;
  const int64_t plane = problem.axes[1].output * problem.axes[2].output;
  return problem.stored_channels() * size_of(problem.types.output) % 16 == 0 &&
         double(plane) * phases * problem.stored_pitch() < 1u << 31;
}

OutputStage::OutputStage(const ConvProblem& problem, const ConvBuffers& buffers)
    : common(problem.epilogue),
      output(buffers.output()),
      residual(buffers.get(Operand::kZ)),
      bias(buffers.get<float>(Operand::kB)),
      scale(buffers.get<float>(Operand::kScale)),
      shift(buffers.get<float>(Operand::kShift)),
      slopes{buffers.get<float>(Operand::kSlope), buffers.get<float>(Operand::kSlope2)},
      frequencies{buffers.get<float>(Operand::kFrequency),
                  buffers.get<float>(Operand::kFrequency2)},
      activations{problem.epilogue.first, problem.epilogue.second},
      join(problem.epilogue.residual),
      begin_step(activations[0].kind == ActivationKind::kIdentity),
      end_step(1 + (join != Residual::kNone || activations[1].kind != ActivationKind::kIdentity)),
      filters(int(problem.filters)),
      broadcast(problem.residual_broadcast),
      residual_pitch(int(problem.residual_pitch())),
      output_pitch(int(problem.output_pitch())),
      shuffle(problem) {
  int64_t stride = broadcast & kChannelAxis ? 1 : filters;
  for (int i = 2; i >= 0; --i) {
    extents[i] = Divisor(problem.axes[i].output);
    const bool repeats = broadcast & (kDepthAxis << i);
    residual_strides[i + 1] = repeats ? 0 : stride;
    if (!repeats) stride *= problem.axes[i].output;
  }
  residual_strides[0] = broadcast & kBatchAxis ? 0 : stride;
}

}  // namespace onnxfuse

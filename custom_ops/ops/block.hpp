// A block is a list of steps around one convolution, its main step. A kernel may run the list
// whole. Where none does, or none gains by it, the block runs as its parts.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/conv_buffers.hpp"
#include "ops/norm_statistics.hpp"
#include "ops/pool.hpp"

namespace onnxfuse {

enum class StepKind { kConv, kMaxPool, kMean, kNorm };

// A step's place in its list.
struct Wiring {
  StepKind kind = StepKind::kConv;
  // How many steps back its X and its Z are made, or 0 for a tensor from outside the block.
  int input = 0, residual = 0;
  bool stored = true;  // its result leaves the block
  bool operator==(const Wiring&) const = default;
};

struct Step {
  std::string name;  // empty for the main step
  Wiring wiring;
  ConvProblem layer;  // of any other kind: the types, the sizes, the window and `norm`
  ConvBuffers buffers;
  int64_t offset = 0;  // the channel of its X at which the step that makes X starts

  // Its result has an address from outside. A range has one even if it need not be written.
  bool has_place() const { return wiring.stored || layer.output_gap; }
  // Makes it load its X from memory, where the step that makes X has this result.
  void read_at(const void* result);

  // Addresses do not count: they change from run to run, and no plan depends on them.
  bool operator==(const Step& other) const {
    return layer == other.layer && wiring == other.wiring && offset == other.offset &&
           name == other.name;
  }
};

struct Block {
  std::vector<Step> steps;

  Block() = default;
  explicit Block(const ConvProblem& layer, const ConvBuffers& buffers = {}) {
    steps.push_back({{}, {}, layer, buffers});
  }
  bool operator==(const Block&) const = default;

  int size() const { return int(steps.size()); }
  int main_index() const;
  const Step& main() const { return steps[main_index()]; }
  const ConvProblem& layer() const { return main().layer; }
  // The step that reads, from outside, the input that leads to the main one.
  Step& entry();

  bool makes_norm() const { return steps.back().wiring.kind == StepKind::kNorm; }
  bool makes_gate() const { return steps.back().name == "excite"; }

  // The address of an operand of the step with this name. An X that an earlier step makes stands
  // for that step's X, and a Y that has no place for the next step's Y. Throws InvalidArgument.
  const void*& address(std::string_view step, Operand operand);

  bool has_constant_weights() const;  // in every step
  double flops() const;
  // With each operand from outside, and each stored result, moved once.
  double bytes() const;
};

// The steps that the ops' attributes stand for. Each takes its types from the main step.
// "expand": the input is a 1x1 convolution of a tensor of `channels`.
void add_expansion(Block& block, int64_t channels, const Activation& activation);
// "shortcut": the added residual is a strided 1x1 convolution, without bias, of a tensor of
// `channels`. Unless it is summed, an 8-bit one has a bias and scales, and its result is bytes on
// the residual's grid.
void add_shortcut(Block& block, int64_t channels, const Axis (&axes)[3]);
// "pool": only a max pool of the result is stored.
void add_max_pool(Block& block, const Axis (&axes)[3]);
// "mean", "squeeze" and "excite": a second result, the first one's mean through two dense layers.
inline constexpr int kGateSteps = 3;
void add_gate(Block& block, int64_t hidden, const Activation& first, const Activation& second);
// "norm": a second result, the norm of the first, which must be stored plainly. It is the last
// step.
void add_norm(Block& block, int64_t group_channels, const NormSettings& settings);
// The same with its operands: the inverse of statistics_of().
void add_norm(Block& block, const NormStatistics& norm);

// A 1x1 convolution on 1x1 maps, with the weights' type and the guarantees of another layer.
ConvProblem dense_like(const ConvProblem& other, int64_t channels, int64_t filters,
                       const Activation& activation = {});
// The same for the step that add_shortcut() adds.
ConvProblem shortcut_like(const ConvProblem& main, int64_t channels);

// The parts, in order. A chain's first link, a norm, or else a step ahead of the main one, comes
// off alone, since a kernel may still take the rest whole. `scratch` gives aligned memory for the
// results that pass between the parts.
std::vector<Block> take_apart(Block block, const std::function<void*(size_t)>& scratch);

Pool max_pool_of(const Step& step);
GlobalPool mean_of(const Step& step);
// Without a workspace. Its input is null while the step before it is in the same block.
NormStatistics statistics_of(const Step& step);

// Calls `function` with the op of a step that is a max pool or a mean.
template <class Function> auto with_pool(const Step& step, Function function) {
  return step.wiring.kind == StepKind::kMean ? function(mean_of(step))
                                             : function(max_pool_of(step));
}

}  // namespace onnxfuse

// What the adapters of all ops with weights share: sizing a convolution, and running it.
#pragma once

#include <vector>

#include "ops/chain.hpp"
#include "ort/operator.hpp"
#include "ort/window.hpp"
#include "plan/planner.hpp"

namespace onnxfuse::ort {

// The attributes of Conv or ConvTranspose.
class ConvGeometry {
 public:
  ConvGeometry(const Node& node, bool transposed);

  int64_t groups() const { return groups_; }
  // Fills in the problem's sizes, and returns the shape of the product. `x` is read in the layout
  // that the problem names.
  Shape fit(const Shape& x, const Tensor& w, ConvProblem& problem) const;

 private:
  Window window_;
  bool transposed_;
  int64_t groups_;
  PadMode pad_mode_;
  std::vector<int64_t> output_padding_;
};

// A 1x1 convolution that takes the place of a node's Z.
class Shortcut {
 public:
  explicit Shortcut(const Node& node);

  // Its step, with X and W, and its result without an address. `rank` is that of the node's X.
  std::pair<Step, Tensor> bind(Call& call, const ConvProblem& main, int rank) const;

 private:
  std::vector<int64_t> strides_;
};

// The attribute `math`, with the provider's option use_tf32.
class Math {
 public:
  explicit Math(const Node& node) : tf32_(node.choice("math", {"tf32", "fp32"}) == 0) {}

  bool allows_tf32(const Call& call, DataType type) const {
    return type != DataType::kFloat32 || (tf32_ && call.allows_tf32());
  }

 private:
  bool tf32_;
};

// Runs the convolutions and blocks of one call, on the node's provider.
class Convolver {
 public:
  Convolver(Call& call, ConvPlanner& planner) : call_(call), planner_(planner) {}

  // Aligned memory that lasts as long as this object.
  void* scratch(size_t bytes);
  // Runs what waits, and then this block. Works out ConvProblem::aligned itself.
  void run(Block block);
  // Runs what waits, as one block.
  void flush();

  // Blocks that have yet to run, each of which reads the result of the one before it.
  std::vector<Link> waiting;

 private:
  void run_apart(Block block);

  Call& call_;
  ConvPlanner& planner_;
  std::vector<Scratch> scratch_;
};

// An op with weights.
class Convolution : public Operator {
 public:
  explicit Convolution(const Node& node) : planner_(node.texts("tuning")) {}

  void compute(Call& call) const override;
  // Does the work, but may leave the block that makes the output waiting.
  virtual void enqueue(Call& call, Convolver& convolver) const = 0;

 private:
  mutable ConvPlanner planner_;
};

}  // namespace onnxfuse::ort

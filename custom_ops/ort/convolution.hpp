// What the adapters of all ops with weights share: sizing a convolution, and running it.
#pragma once

#include <vector>

#include "ort/call.hpp"
#include "ort/window.hpp"
#include "plan/blocks.hpp"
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
  std::vector<int64_t> output_padding_;
};

// Runs the convolutions and blocks of one call, on the node's provider.
class Convolver final : public PartRunner {
 public:
  Convolver(Call& call, ConvPlanner& planner) : call_(call), planner_(planner) {}

  void* scratch(size_t bytes) override;
  // Works out ConvProblem::aligned itself.
  void run(const ConvProblem& problem, const ConvBuffers& buffers) override;
  void run(const Pool& pool) override;
  void run(const GlobalPool& pool) override;

 private:
  Call& call_;
  ConvPlanner& planner_;
  std::vector<Scratch> scratch_;
};

}  // namespace onnxfuse::ort

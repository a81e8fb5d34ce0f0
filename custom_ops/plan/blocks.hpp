// A block is a convolution with neighbouring layers joined to it (see Stage). Where no kernel runs
// a block whole, or none is expected to gain by it, it runs as its parts.
#pragma once

#include "ops/conv.hpp"
#include "ops/pool.hpp"

namespace onnxfuse {

// Runs, or costs, the parts in the order that it is given them.
class PartRunner {
 public:
  virtual ~PartRunner() = default;
  // Aligned memory that lasts until the whole block has been enqueued.
  virtual void* scratch(size_t bytes) = 0;
  virtual void run(const ConvProblem& problem, const ConvBuffers& buffers) = 0;
  virtual void run(const Pool& pool) = 0;
  virtual void run(const GlobalPool& pool) = 0;
};

// Takes one stage off a block. What is left may be a block again.
void run_apart(const ConvProblem& problem, const ConvBuffers& buffers, PartRunner& runner);

// The shortcut as a convolution of its own.
ConvProblem shortcut_alone(const ConvProblem& problem);

}  // namespace onnxfuse

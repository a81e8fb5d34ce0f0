// The interface of a GPU convolution kernel, and the one table of them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "ops/conv.hpp"

namespace onnxfuse {

class ConvKernel {
 public:
  explicit ConvKernel(std::string name, int stages = 0) : name_(std::move(name)), stages_(stages) {}
  virtual ~ConvKernel() = default;

  // Tuning records hold this. Names that start with "sm90" run on Hopper alone.
  const std::string& name() const { return name_; }

  // The bits of Stage that it knows. It is never asked about a problem with any other.
  int stages() const { return stages_; }

  // The expected time in microseconds, or nothing if this kernel cannot run the problem. Pure.
  virtual std::optional<double> predict(const ConvProblem& problem, const Device& device) const = 0;

  virtual size_t workspace_bytes(const ConvProblem&, const Device&) const { return 0; }

  // Enqueues a problem that predict() accepted.
  virtual void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
                   cudaStream_t stream) const = 0;

 private:
  std::string name_;
  int stages_;
};

using KernelTable = std::vector<std::unique_ptr<const ConvKernel>>;

// Every kernel. Dispatch, tuning and the tests all read this table.
const KernelTable& conv_kernels();

// Writes the input to `buffers.workspace` in plain form (see ConvProblem::has_plain_input).
void prepare_input(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
                   cudaStream_t stream);

}  // namespace onnxfuse

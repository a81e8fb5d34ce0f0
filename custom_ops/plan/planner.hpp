// Chooses the GPU kernel for each problem that one node meets, and remembers the choice.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "ops/conv.hpp"

namespace onnxfuse {

class ConvKernel;

// One kernel bound to one non-empty problem on one device, or none for a block that runs apart.
class ConvPlan {
 public:
  ConvPlan(const ConvProblem& problem, const Device& device, const ConvKernel* kernel);

  bool runs_apart() const { return !kernel_; }
  const std::string& kernel_name() const;
  // The size of ConvBuffers::workspace.
  size_t workspace_bytes() const { return workspace_bytes_; }
  // Only enqueues work, so it may be captured in a CUDA graph. Throws DeviceError.
  void run(const ConvBuffers& buffers, cudaStream_t stream) const;

  bool serves(const ConvProblem& problem, const Device& device) const {
    return &device == device_ && problem == problem_;
  }

 private:
  ConvProblem problem_;
  const Device* device_;
  const ConvKernel* kernel_;
  bool prepares_input_;
  size_t workspace_bytes_ = 0;
};

struct RankedKernel {
  const ConvKernel* kernel;
  double microseconds;  // predicted
};

// The kernels that can run the problem, fastest first by the cost model. Empty only for a block.
// With ONNXFUSE_FAMILY=sm80 in the environment, Hopper's own kernels are left out.
std::vector<RankedKernel> rank_kernels(const ConvProblem& problem, const Device& device);

// Safe to share between threads.
class ConvPlanner {
 public:
  explicit ConvPlanner(std::vector<std::string> tuning_records);
  ConvPlan plan(const ConvProblem& problem, const Device& device);

 private:
  static constexpr size_t kMaxPlans = 64;
  const std::vector<std::string> tuning_records_;
  std::mutex mutex_;
  std::list<ConvPlan> plans_;  // most recently used first
};

}  // namespace onnxfuse

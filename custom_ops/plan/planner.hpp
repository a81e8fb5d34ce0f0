// Chooses how to run each block that one node meets on the GPU, and remembers the choice.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "plan/kernel.hpp"

namespace onnxfuse {

// One way to run a block.
struct Candidate {
  const ConvKernel* kernel;  // or null, to run it as its parts
  double microseconds;       // predicted

  // The kernel's, or "apart".
  const std::string& name() const;
};

// The time that ranks a candidate, or nothing if it cannot run the block.
std::optional<double> estimate(const ConvKernel* kernel, const Block& block,
                               const Pricing& pricing);

// The ways to run a block whose main step is a convolution, fastest first by the cost model.
std::vector<Candidate> rank_candidates(const Block& block, const Pricing& pricing);
// The same, for the family that the device is planned as.
std::vector<Candidate> rank_candidates(const Block& block, const Device& device);

// The small kernels that do what a convolution's kernel cannot, in the order in which they run.
struct Passes {
  bool input = false;  // prepare_input(), ahead of it
  bool snake = false;  // a Pointwise step, for the epilogue from its first Snake on
  bool store = false;  // a ResultStore
};

// One of the candidates for one non-empty block on one device.
class ConvPlan {
 public:
  ConvPlan(const Block& block, const Device& device, const ConvKernel* kernel);

  bool runs_apart() const { return !kernel_; }
  // The kernel cannot read the input as it lies, so prepare_input() runs ahead of it.
  bool prepares_input() const { return passes_.input; }
  // A pass after the kernel ends the epilogue, or stores the result.
  bool finishes_output() const { return passes_.snake || passes_.store; }
  const std::string& kernel_name() const { return kernel_->name(); }
  size_t workspace_bytes() const { return prepared_bytes_ + result_bytes_ + kernel_bytes_; }
  // Only enqueues work, so it may be captured in a CUDA graph. Throws DeviceError.
  void run(const Block& block, const Queue& queue) const;

 private:
  const ConvKernel* kernel_;
  Passes passes_;
  size_t prepared_bytes_ = 0, result_bytes_ = 0,
         kernel_bytes_ = 0;  // of the workspace, in that order
};

// Safe to share between threads.
class ConvPlanner {
 public:
  explicit ConvPlanner(std::vector<std::string> tuning_records);
  ConvPlan plan(const Block& block, const Device& device);

 private:
  struct Entry {
    Block block;
    const Device* device;
    ConvPlan plan;
  };

  static constexpr size_t kMaxPlans = 64;
  const std::vector<std::string> tuning_records_;
  std::mutex mutex_;
  std::list<Entry> plans_;  // most recently used first
};

// For a kernel that leaves a part of its work to the best other one. Ranking them all takes longer
// than a launch may, so the choices are kept.
ConvPlan plan_of_part(const Block& part, const Device& device);

}  // namespace onnxfuse

// Runs blocks outside ONNX Runtime.
#pragma once

#include <span>
#include <vector>

#include "plan/planner.hpp"

namespace onnxfuse {

// Device memory that lives as long as this object.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() {
    for (void* block : blocks_) cudaFree(block);
  }

  void* allocate(size_t bytes) {
    void*& block = blocks_.emplace_back(nullptr);
    if (bytes > 0) check_cuda(cudaMalloc(&block, bytes), "allocating memory for a kernel's trial");
    return block;
  }

 private:
  std::vector<void*> blocks_;
};

// It keeps its scratch memory, so a run that repeats the one before allocates nothing, and can be
// captured in a graph.
class Runner {
 public:
  Runner(const Device& device, cudaStream_t stream) : device_(device), stream_(stream) {}

  // The parts of a block that runs apart get the planner's choices.
  void run(const Block& block, const ConvPlan& plan) { used_ = 0, run_planned(block, plan, false); }
  // Every step on its own, which gives the answer that a block's kernels must match.
  void run_separately(const Block& block) { used_ = 0, run_apart(block, true); }

 private:
  void run_planned(const Block& block, const ConvPlan& plan, bool separately);
  void run_apart(const Block& block, bool separately);
  void run_statistics(NormStatistics norm);
  void* scratch(size_t bytes);

  const Device& device_;
  cudaStream_t stream_;
  ConvPlanner planner_{std::vector<std::string>{}};
  DeviceMemory memory_;
  std::vector<std::span<char>> scratch_;
  size_t used_ = 0;
};

}  // namespace onnxfuse

// Checks and times every kernel that can run a problem. This is what `onnxfuse tune` records.
#pragma once

#include <vector>

#include "plan/planner.hpp"

namespace onnxfuse {

struct Measurement {
  RankedKernel candidate;
  bool correct;
  double microseconds;  // per launch, among dependent launches on a warm cache
};

// In the heuristic's order. The general kernel is included only where nothing else runs.
std::vector<Measurement> measure(const ConvProblem& problem, const Device& device);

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

}  // namespace onnxfuse

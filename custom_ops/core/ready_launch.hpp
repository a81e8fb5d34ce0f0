// A kernel launch with everything worked out, which can be made again at little cost.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>
#include <vector>

namespace onnxfuse {

struct LaunchConfig {
  const void* function;
  dim3 grid, block;
  int shared_bytes, cluster;
  bool starts_early;

  cudaError_t submit(void* const* arguments, cudaStream_t stream) const;
};

// It owns a copy of its arguments.
class ReadyLaunch {
 public:
  ReadyLaunch(const LaunchConfig& config, void* const* arguments, std::span<const size_t> sizes);
  ReadyLaunch(ReadyLaunch&&) = default;

  void run(cudaStream_t stream) const;

 private:
  struct alignas(64) Line {  // as a tensor map is aligned
    std::byte bytes[64];
  };

  LaunchConfig config_;
  std::vector<Line> storage_;
  std::vector<void*> arguments_;  // into the storage
};

// While this is set, each launch of the thread is also added to it.
inline thread_local std::vector<ReadyLaunch>* launch_log = nullptr;

}  // namespace onnxfuse

// A process-wide record of the kernels run between start_trace() and stop_trace().
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace onnxfuse {

struct Work {
  double flops = 0;
  std::string problem;              // of a convolution
  double bytes = 0;                 // where the sizes of the node's tensors would mislead
  std::vector<std::string> blocks;  // that it is a part of, outermost first
};

struct Launch {
  std::string node;
  const char* op;
  bool on_gpu;
  Work work;
  int64_t bytes;
};

// Starts afresh, discarding a trace that was not stopped.
void start_trace(bool timed);
// The launches since then, as JSON.
std::string stop_trace();
bool tracing();

// Calls `run`, which returns its kernel's name, and records the launch.
void trace(Launch launch, cudaStream_t stream, const std::function<std::string_view()>& run);

}  // namespace onnxfuse

#include "core/ready_launch.hpp"

#include <cstring>

#include "core/device.hpp"
#include "core/portable.hpp"

namespace onnxfuse {

cudaError_t LaunchConfig::submit(void* const* arguments, cudaStream_t stream) const {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{grid, block, size_t(shared_bytes), stream, attributes, count};
  return cudaLaunchKernelExC(&config, function, const_cast<void**>(arguments));
}

ReadyLaunch::ReadyLaunch(const LaunchConfig& config, void* const* arguments,
                         std::span<const size_t> sizes)
    : config_(config) {
  size_t lines = 0;
  for (const size_t size : sizes) lines += ceil_div(size, sizeof(Line));
  storage_.resize(lines);
  Line* next = storage_.data();
  for (const size_t size : sizes) {
    arguments_.push_back(std::memcpy(next, *arguments++, size));
    next += ceil_div(size, sizeof(Line));
  }
}

void ReadyLaunch::run(cudaStream_t stream) const {
  check_cuda(config_.submit(arguments_.data(), stream), "launching a kernel");
}

}  // namespace onnxfuse

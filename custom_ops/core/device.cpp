#include "core/device.hpp"

#include <map>
#include <mutex>

#include "core/error.hpp"

namespace onnxfuse {

const Device& current_device() {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal), "finding the current GPU");
  const std::lock_guard lock(mutex);
  if (const auto found = devices.find(ordinal); found != devices.end()) return found->second;
  cudaDeviceProp facts;
  check_cuda(cudaGetDeviceProperties(&facts, ordinal), "reading the GPU's properties");
  return devices[ordinal] = {ordinal,
                             facts.name,
                             facts.major * 10 + facts.minor,
                             facts.multiProcessorCount,
                             static_cast<int>(facts.sharedMemPerBlockOptin),
                             facts.l2CacheSize};
}

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a recoverable error is not reported a second time
  throw DeviceError(join_text("CUDA failed while ", action, ": ", cudaGetErrorString(status)));
}

}  // namespace onnxfuse

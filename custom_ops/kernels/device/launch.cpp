#include "kernels/device/launch.hpp"

#include <algorithm>
#include <set>

#include "core/family.hpp"
#include "core/portable.hpp"

namespace onnxfuse {
namespace {

// Shared memory that leaves no room for one block more than a multiprocessor's share.
int bytes_for_even_share(const LaunchShape& shape, const Device& device) {
  const int share = ceil_div<int>(shape.grid.x * shape.grid.y, device.multiprocessors);
  return (device.shared_bytes_per_block + kReservedSharedBytes) / (share + 1) -
         kReservedSharedBytes + 128;
}

// Always to the device's limit, so that threads launching with different sizes cannot undercut each
// other.
void raise_shared_limit(const void* kernel, const Device& device) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  device.shared_bytes_per_block),
             "raising a kernel's shared memory limit");
}

}  // namespace

void enqueue(const void* kernel, const LaunchShape& shape, const Device& device,
             cudaStream_t stream, void** arguments) {
  last_launch_went_backwards = shape.backwards;
  const int shared_bytes =
      std::max(shape.shared_bytes, shape.even ? bytes_for_even_share(shape, device) : 0);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (abilities_of(own_family(device)).has(Ability::kDependentLaunch)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{shape.grid, shape.block, size_t(shared_bytes),
                                  stream,     attributes,  count};
  // Raising the limit takes half a microsecond, so a thread does it once for each kernel, and again
  // if a launch is refused, as it would be in a new context.
  thread_local std::set<std::pair<int, const void*>> raised;
  const bool large = shared_bytes > 48 * 1024;
  if (large && raised.insert({device.ordinal, kernel}).second) raise_shared_limit(kernel, device);
  cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  if (large && status == cudaErrorInvalidValue) {
    cudaGetLastError();
    raise_shared_limit(kernel, device);
    status = cudaLaunchKernelExC(&config, kernel, arguments);
  }
  check_cuda(status, "launching a kernel");
}

}  // namespace onnxfuse

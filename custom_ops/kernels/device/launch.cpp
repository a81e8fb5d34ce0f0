#include "kernels/device/launch.hpp"

#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "core/family.hpp"
#include "core/portable.hpp"

namespace onnxfuse {
namespace {

// A block gets 48 KiB without asking, static shared memory included.
constexpr int kUnaskedBytes = 32 * 1024;

// Shared memory that leaves no room on a multiprocessor for one block more than `blocks`.
int bytes_to_admit(int blocks, const Device& device) {
  return (device.shared_bytes_per_block + kReservedSharedBytes) / (blocks + 1) -
         kReservedSharedBytes + 128;
}

// A GPU that is held to another's limits keeps no more blocks resident than that one would.
int shared_bytes_for(const LaunchShape& shape, const Device& device) {
  const Device& actual = device.actual ? *device.actual : device;
  int bytes = shape.shared_bytes;
  if (shape.even) {
    const int share = ceil_div<int>(shape.grid.x * shape.grid.y, device.multiprocessors);
    bytes = std::max(bytes, bytes_to_admit(share, actual));
  }
  if (!device.actual) return bytes;
  require(shape.shared_bytes <= device.shared_bytes_per_block, "a kernel needs ",
          shape.shared_bytes, " bytes of shared memory, and ONNXFUSE_FAMILY allows ",
          device.shared_bytes_per_block);
  const auto resident = [&](const Device& on) {
    const int threads = round_up<int>(shape.block.x * shape.block.y * shape.block.z, 32);
    return std::min(on.blocks_that_fit(shape.shared_bytes),
                    on.threads_per_multiprocessor() / threads);
  };
  if (resident(device) >= resident(actual)) return bytes;
  return std::max(bytes, bytes_to_admit(resident(device), actual));
}

// Always to the device's limit, so that threads launching with different sizes cannot undercut each
// other.
void raise_shared_limit(const void* kernel, const Device& device) {
  cudaFuncAttributes facts;
  check_cuda(cudaFuncGetAttributes(&facts, kernel), "reading a kernel's attributes");
  const int limit = (device.actual ? *device.actual : device).shared_bytes_per_block;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  limit - int(facts.sharedSizeBytes)),
             "raising a kernel's shared memory limit");
}

}  // namespace

void enqueue(const void* kernel, const LaunchShape& shape, const Device& device,
             cudaStream_t stream, void** arguments) {
  last_launch_went_backwards = shape.backwards;
  const int shared_bytes = shared_bytes_for(shape, device);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (abilities_of(family_of(device)).has(Ability::kDependentLaunch)) {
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
  const bool large = shared_bytes > kUnaskedBytes || shared_bytes > shape.shared_bytes;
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

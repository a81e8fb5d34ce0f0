#include "kernels/device/launch.hpp"

#include <algorithm>
#include <map>

#include "core/error.hpp"
#include "core/family.hpp"
#include "core/portable.hpp"
#include "core/ready_launch.hpp"
#include "kernels/device/turing_ptx.hpp"

namespace onnxfuse {
namespace {

// A block gets 48 KiB without asking, static shared memory included.
constexpr int kUnaskedBytes = 48 * 1024;

// Shared memory that leaves no room on a multiprocessor for one block more than `blocks`.
int bytes_to_admit(int blocks, const Device& device) {
  const int reserved = device.reserved_shared_bytes();
  return (device.shared_bytes_per_block + reserved) / (blocks + 1) - reserved + 128;
}

// A GPU that is held to another's limits keeps no more blocks resident than that one would.
int shared_bytes_for(const LaunchShape& shape, int static_bytes, const Device& device) {
  const Device& actual = device.actual ? *device.actual : device;
  int bytes = shape.shared_bytes;
  if (shape.even) {
    const int share = ceil_div<int>(shape.grid.x * shape.grid.y, device.multiprocessors);
    bytes = std::max(bytes, bytes_to_admit(share, actual));
  }
  if (!device.actual) return bytes;
  const int needed = shape.shared_bytes + static_bytes;
  require(needed <= device.shared_bytes_per_block, "a kernel needs ", needed,
          " bytes of shared memory, and ONNXFUSE_FAMILY allows ", device.shared_bytes_per_block);
  const auto resident = [&](const Device& on) {
    const int threads = round_up<int>(shape.block.x * shape.block.y * shape.block.z, 32);
    return std::min(on.blocks_that_fit(needed), on.threads_per_multiprocessor() / threads);
  };
  if (resident(device) >= resident(actual)) return bytes;
  return std::max(bytes, bytes_to_admit(resident(device), actual) - static_bytes);
}

// What a kernel is on one device.
struct Code {
  const void* function;
  int static_shared_bytes;
  bool starts_early;
  bool limit_raised = false;
};

// Asking CUDA takes half a microsecond, so a thread does it once for each kernel.
Code& code_of(const void* kernel, const Device& device) {
  thread_local std::map<std::pair<const Device*, const void*>, Code> known;
  if (const auto found = known.find({&device, kernel}); found != known.end()) return found->second;
  const bool stands_in = family_of(device) == Family::kSm75 && device.capability >= 80;
  const void* function = stands_in ? from_turing_ptx(kernel) : kernel;
  cudaFuncAttributes facts;
  check_cuda(cudaFuncGetAttributes(&facts, function), "reading a kernel's attributes");
  // Under CUDA_FORCE_PTX_JIT the driver takes Ampere's PTX, which does not wait for its inputs.
  const bool early = abilities_of(device).has(Ability::kDependentLaunch) && facts.ptxVersion >= 90;
  return known[{&device, kernel}] = {function, int(facts.sharedSizeBytes), early};
}

// Always to the device's limit, so that threads launching with different sizes cannot undercut each
// other.
void raise_shared_limit(Code& code, const Device& device) {
  const int limit = (device.actual ? *device.actual : device).shared_bytes_per_block;
  check_cuda(cudaFuncSetAttribute(code.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  limit - code.static_shared_bytes),
             "raising a kernel's shared memory limit");
  code.limit_raised = true;
}

}  // namespace

void enqueue(const void* kernel, const LaunchShape& shape, const Device& device,
             cudaStream_t stream, void** arguments, std::span<const size_t> sizes) {
  last_launch_went_backwards = shape.backwards;
  Code& code = code_of(kernel, device);
  const int shared_bytes = shared_bytes_for(shape, code.static_shared_bytes, device);
  const LaunchConfig config{code.function, shape.grid,    shape.block,
                            shared_bytes,  shape.cluster, code.starts_early};
  const bool large =
      shared_bytes + code.static_shared_bytes >= kUnaskedBytes || shared_bytes > shape.shared_bytes;
  if (large && !code.limit_raised) raise_shared_limit(code, device);
  cudaError_t status = config.submit(arguments, stream);
  if (large && status == cudaErrorInvalidValue) {  // as in a new context
    cudaGetLastError();
    raise_shared_limit(code, device);
    status = config.submit(arguments, stream);
  }
  check_cuda(status, "launching a kernel");
  if (launch_log) launch_log->emplace_back(config, arguments, sizes);
}

}  // namespace onnxfuse

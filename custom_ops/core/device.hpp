// What the kernels need to know about a GPU, and the checking of CUDA calls.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <string>

#include "core/portable.hpp"

namespace onnxfuse {

// Of shared memory, for each resident block from Ampere on.
inline constexpr int kReservedSharedBytes = 1024;

struct Device {
  int ordinal = 0;
  std::string name;
  int capability = 0;  // 90 for Hopper
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // the opt-in limit
  int l2_bytes = 0;
  double clocks_per_microsecond = 0, memory_bytes_per_microsecond = 0;  // at their peaks
  // Set while ONNXFUSE_FAMILY holds the GPU to an earlier one's instructions and limits. The shared
  // memory above is then that one's.
  const Device* actual = nullptr;
  int held_capability = 0;

  int planned_capability() const { return actual ? held_capability : capability; }
  int threads_per_multiprocessor() const {
    const int planned = planned_capability();
    if (planned < 80) return 1024;
    return planned == 80 || planned == 90 || planned / 10 == 10 ? 2048 : 1536;
  }

  int reserved_shared_bytes() const { return planned_capability() < 80 ? 0 : kReservedSharedBytes; }

  // How many blocks of this much shared memory one multiprocessor holds.
  int blocks_that_fit(int shared_bytes) const {
    if (planned_capability() < 80)  // up to 16, in pages of 256 bytes
      return std::min(16, shared_bytes_per_block / round_up(std::max(shared_bytes, 1), 256));
    return (shared_bytes_per_block + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
  }
};

// The calling thread's current GPU, as ONNXFUSE_FAMILY leaves it. The facts are read once per
// device and live until exit.
const Device& current_device();

// The same, but an H100 where there is no GPU. Planning is pure, so it can still say what that
// runs.
const Device& current_or_nominal_device();

// Throws DeviceError, naming `action`, unless `status` is success.
void check_cuda(cudaError_t status, const char* action);

}  // namespace onnxfuse

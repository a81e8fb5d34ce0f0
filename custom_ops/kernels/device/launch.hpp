// The host's side of every kernel launch. See launch.cuh.
#pragma once

#include <span>
#include <type_traits>

#include "core/device.hpp"

namespace onnxfuse {

struct LaunchShape {
  dim3 grid, block;
  int shared_bytes = 0;
  int cluster = 1;         // blocks per cluster, along x
  bool backwards = false;  // the kernel visits the last pixels first
  // A kernel that starts early finds room on only some multiprocessors, and would crowd onto those.
  // This keeps any one of them from taking more than its share of the blocks.
  bool even = false;
};

// A kernel that starts where the one ahead of it ended finds that part of its input in L2. So the
// kernels that can go either way choose the opposite of this. Results do not depend on it.
inline thread_local bool last_launch_went_backwards = false;

void enqueue(const void* kernel, const LaunchShape& shape, const Device& device,
             cudaStream_t stream, void** arguments, std::span<const size_t> sizes);

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const Device& device,
            cudaStream_t stream, const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  const size_t sizes[] = {sizeof(Parameters)...};
  enqueue(reinterpret_cast<const void*>(kernel), shape, device, stream, addresses, sizes);
}

}  // namespace onnxfuse

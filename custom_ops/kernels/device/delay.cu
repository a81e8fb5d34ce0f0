#include <cstdint>

#include "core/delay.hpp"
#include "core/device.hpp"

namespace onnxfuse {
namespace {

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void delay_kernel(uint64_t duration) {
  const uint64_t start = nanoseconds();
  while (nanoseconds() - start < duration) {
  }
}

}  // namespace

void delay_stream(cudaStream_t stream, int microseconds) {
  delay_kernel<<<1, 1, 0, stream>>>(uint64_t(microseconds) * 1000);
  check_cuda(cudaGetLastError(), "delaying the stream");
}

}  // namespace onnxfuse

// Ranges of channels moved between tensors with the same pixels: a concatenation or a split.
#pragma once

#include <cstdint>
#include <vector>

#include "core/device.hpp"

namespace onnxfuse {

// `bytes` to copy for each pixel. A pitch is the bytes from one pixel to the next.
struct ChannelSlice {
  const char* from = nullptr;
  char* to = nullptr;
  int64_t bytes = 0, from_pitch = 0, to_pitch = 0;
};

struct ChannelCopy {
  int64_t pixels = 0;
  std::vector<ChannelSlice> slices;  // none is empty
};

const char* run_on_cpu(const ChannelCopy& copy);
const char* run_on_gpu(const ChannelCopy& copy, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse

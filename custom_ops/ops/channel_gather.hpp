// Each pixel's channels in another order, as a table gives it.
#pragma once

#include <cstdint>

#include "core/data_type.hpp"
#include "core/device.hpp"

namespace onnxfuse {

// Output channel i is input channel indices[i], or zero if the input has no such channel.
struct ChannelGather {
  DataType type = DataType::kFloat32;
  int64_t pixels = 0, input_channels = 0, output_channels = 0;
  const void* input = nullptr;
  const int32_t* indices = nullptr;
  bool constant_indices = false;  // no kernel ahead writes them
  void* output = nullptr;
};

const char* run_on_cpu(const ChannelGather& gather);
const char* run_on_gpu(const ChannelGather& gather, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse

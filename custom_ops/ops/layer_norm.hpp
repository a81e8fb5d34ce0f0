// y = (x - mean) / sqrt(variance + epsilon) * scale + bias, along each row of x.
#pragma once

#include <cstdint>

#include "core/data_type.hpp"
#include "core/device.hpp"

namespace onnxfuse {

struct LayerNorm {
  DataType type = DataType::kFloat32;
  int64_t rows = 1, channels = 1;
  int64_t counted = 1;  // the leading channels that the mean and the variance are of
  float epsilon = 0;
  const void* input = nullptr;
  const float *scale = nullptr, *bias = nullptr;  // the bias may be null
  bool constant_vectors = false;                  // no kernel writes the scale or the bias
  void* output = nullptr;
};

const char* run_on_cpu(const LayerNorm& norm);
const char* run_on_gpu(const LayerNorm& norm, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse

// Makes a norm: the scale and the shift, for each sample and channel, with which x * scale + shift
// is ((x - mean) / sqrt(variance + epsilon) * scale + bias) * sample_scale + sample_shift. The mean
// and the variance are over one sample's pixels and one group of adjacent channels.
#pragma once

#include <cstdint>

#include "core/data_type.hpp"
#include "core/device.hpp"

namespace onnxfuse {

// Of the input's type. Null `values` leave their step out.
struct SampleValues {
  const void* values = nullptr;
  int64_t pitch = 0;  // elements from one sample's to the next's; 0 if one row serves all
};

struct NormStatistics {
  DataType type = DataType::kFloat32;
  int64_t batch = 1, area = 1, channels = 1, group_channels = 1;
  float epsilon = 0;
  const void* input = nullptr;
  int64_t input_gap = 0;                          // other channels after each pixel's
  const float *scale = nullptr, *bias = nullptr;  // each may be null
  SampleValues sample_scale, sample_shift;
  float* output = nullptr;    // [batch, 2, channels]: the scales, then the shifts
  void* workspace = nullptr;  // on the GPU: workspace_bytes() of aligned memory, with any contents

  ONNXFUSE_PORTABLE int64_t input_pitch() const { return channels + input_gap; }
  double bytes() const { return double(batch) * channels * (area * size_of(type) + 8); }
};

const char* run_on_cpu(const NormStatistics& norm);
// It depends on no address, and may be 0.
size_t workspace_bytes(const NormStatistics& norm, const Device& device);
const char* run_on_gpu(const NormStatistics& norm, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse

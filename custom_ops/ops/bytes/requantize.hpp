// Takes a tensor from floats to bytes, from bytes to floats, or from one grid to another.
#pragma once

#include "core/activation.hpp"
#include "core/data_type.hpp"
#include "core/device.hpp"
#include "core/grid.hpp"

namespace onnxfuse {

struct Requantize {
  DataType input_type, output_type;  // bytes to bytes or float16; float16 or float32 to bytes
  Grid input_grid, output_grid;      // of whichever is bytes
  Clamp clamp;
  int64_t pixels = 0, channels = 0;
  const void* input = nullptr;
  void* output = nullptr;
  int64_t input_gap = 0, output_gap = 0;

  double bytes() const {
    return double(pixels) * channels * (size_of(input_type) + size_of(output_type));
  }

  // Calls `function` with a value of each of the two types.
  template <class Function> void with_types(Function function) const {
    if (output_type != DataType::kUInt8) return function(uint8_t{}, __half{});
    if (input_type == DataType::kUInt8) return function(uint8_t{}, uint8_t{});
    if (input_type == DataType::kFloat16) return function(__half{}, uint8_t{});
    function(float{}, uint8_t{});
  }
};

const char* run_on_cpu(const Requantize& step);
const char* run_on_gpu(const Requantize& step, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse

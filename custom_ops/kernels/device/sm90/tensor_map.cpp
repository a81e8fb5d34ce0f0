#include "kernels/device/sm90/tensor_map.hpp"

#include <algorithm>

#include "core/device.hpp"
#include "core/error.hpp"

namespace onnxfuse {
namespace {

constexpr int kMaxRank = 5;

// Found at run time, so that the library loads on a machine with no driver.
template <class Function> Function* driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "looking up a driver function");
  if (!function) throw DeviceError(join_text("the NVIDIA driver has no ", name));
  return reinterpret_cast<Function*>(function);
}

CUtensorMapDataType element_type(DataType type) {
  switch (type) {
    case DataType::kFloat32:
      return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    case DataType::kFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DataType::kBFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DataType::kUInt8:
    case DataType::kInt8:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case DataType::kInt32:
      return CU_TENSOR_MAP_DATA_TYPE_INT32;
  }
  __builtin_unreachable();
}

CUtensorMapSwizzle swizzle_for(int row_bytes) {
  return row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
         : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                           : CU_TENSOR_MAP_SWIZZLE_128B;
}

// Encoding needs a context, which a thread that has launched nothing yet does not have.
template <class Encode> CUtensorMap encoded(Encode encode) {
  CUtensorMap map;
  CUresult status = encode(&map);
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    check_cuda(cudaSetDevice(current_device().ordinal), "binding the GPU to a thread");
    status = encode(&map);
  }
  if (status != CUDA_SUCCESS)
    throw DeviceError(join_text("the driver refused a TMA descriptor with error ", int(status)));
  return map;
}

}  // namespace

CUtensorMap tiled_map(DataType type, const void* data, std::initializer_list<TensorAxis> axes,
                      bool swizzled) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t box[kMaxRank], steps[kMaxRank], rank = 0;
  for (const TensorAxis& axis : axes) {
    sizes[rank] = axis.size, strides[rank] = axis.stride * size_of(type);
    box[rank] = (axis.box - 1) * axis.step + 1, steps[rank++] = axis.step;
  }
  return encoded([&](CUtensorMap* map) {
    return encode(map, element_type(type), rank, const_cast<void*>(data), sizes, strides + 1, box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  swizzled ? swizzle_for(box[0] * size_of(type)) : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

bool fits_im2col(const WalkedAxis& axis, int64_t reach, int rank) {
  const int64_t span = int64_t{1} << 16 / rank;  // the axes share 16 bits
  return std::min(axis.lower, axis.upper) >= -span / 2 &&
         std::max(axis.lower, axis.upper) < span / 2 && reach < span && axis.step <= 8;
}

CUtensorMap im2col_map(DataType type, const void* data, Samples samples, int64_t channels,
                       int64_t pitch, std::span<const WalkedAxis> axes, int box_channels,
                       int box_pixels) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  cuuint64_t sizes[kMaxRank] = {cuuint64_t(channels)};
  cuuint64_t strides[kMaxRank] = {cuuint64_t(pitch * size_of(type))};
  cuuint32_t steps[kMaxRank] = {1, 1, 1, 1, 1}, rank = 0;
  int lower[3], upper[3];
  for (const WalkedAxis& axis : axes) {
    lower[rank] = int(axis.lower), upper[rank++] = int(axis.upper);
    sizes[rank] = axis.size, steps[rank] = axis.step, strides[rank] = strides[rank - 1] * axis.size;
  }
  sizes[rank + 1] = samples.count, strides[rank] = samples.stride * size_of(type);
  return encoded([&](CUtensorMap* map) {
    return encode(map, element_type(type), rank + 2, const_cast<void*>(data), sizes, strides, lower,
                  upper, box_channels, box_pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  swizzle_for(box_channels * size_of(type)), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
}

}  // namespace onnxfuse

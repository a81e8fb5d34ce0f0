// What Pool and SpatialResize run on bytes, once they have checked the tensors' sizes.
#pragma once

#include "ops/pool.hpp"
#include "ops/resize.hpp"

namespace onnxfuse::bytes {

const char* max_pool(const Pool& pool, const Device& device, cudaStream_t stream);
const char* resize_nearest(const Resize& resize, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse::bytes

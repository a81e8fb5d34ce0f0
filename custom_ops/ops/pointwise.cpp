#include "ops/pointwise.hpp"

namespace onnxfuse {

FullShape broadcast_strides(const Shape& shape, int64_t gap) {
  const FullShape sizes = shape.full();
  FullShape strides;
  int64_t stride = 1;
  for (int axis = kMaxRank - 1; axis >= 0; --axis) {
    strides[axis] = sizes[axis] == 1 ? 0 : stride;
    stride *= sizes[axis] + (axis == kMaxRank - 1 ? gap : 0);
  }
  return strides;
}

}  // namespace onnxfuse

#include "ops/shape.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace onnxfuse {

Shape::Shape(std::span<const int64_t> sizes) : rank_(int(sizes.size())) {
  std::ranges::copy(sizes, sizes_.begin());
}

Shape Shape::with_channels(int64_t channels) const {
  Shape shape = *this;
  shape[rank_ - 1] = channels;
  return shape;
}

int64_t Shape::elements() const {
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  // An empty tensor is held to the limit too, so that any of its sizes may be multiplied.
  int64_t count = 1;
  bool empty = false;
  for (int axis = 0; axis < rank_; ++axis) {
    empty |= sizes_[axis] == 0;
    const bool overflow = __builtin_mul_overflow(count, std::max<int64_t>(sizes_[axis], 1), &count);
    require(!overflow && count <= kMaxElements, "a tensor of shape ", *this, " is too large");
  }
  return empty ? 0 : count;
}

FullShape Shape::full() const {
  FullShape sizes{sizes_[0], 1, 1, 1, 1};
  std::copy_backward(sizes_.begin() + 1, sizes_.begin() + rank_, sizes.end());
  return sizes;
}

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

std::string text_of(const Shape& shape) {
  std::string text = "[";
  for (int axis = 0; axis < shape.rank(); ++axis) text += join_text(axis ? ", " : "", shape[axis]);
  return text + ']';
}

}  // namespace onnxfuse

// The shape of a channels-last tensor, [N, spatial..., C], and the limits on its size.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace onnxfuse {

inline constexpr int kMaxRank = 5;

// The longest spatial axis, and the largest stride, dilation, pad or window. With these bounds no
// position on an axis overflows 32 bits.
inline constexpr int64_t kMaxAxisLength = int64_t{1} << 30;
inline constexpr int64_t kMaxWindowValue = int64_t{1} << 24;

// Batch, depth, height, width and channels.
using FullShape = std::array<int64_t, kMaxRank>;

class Shape {
 public:
  Shape() = default;
  // `sizes` holds at most kMaxRank values.
  explicit Shape(std::span<const int64_t> sizes);

  int rank() const { return rank_; }
  const int64_t* data() const { return sizes_.data(); }
  int64_t operator[](int axis) const { return sizes_[axis]; }
  int64_t& operator[](int axis) { return sizes_[axis]; }
  int64_t channels() const { return sizes_[rank_ - 1]; }
  Shape with_channels(int64_t channels) const;
  bool operator==(const Shape&) const = default;

  // Throws InvalidArgument if the count of the tensor's bytes could overflow.
  int64_t elements() const;
  // With 1 for the leading spatial axes that it lacks. The rank must be at least 2.
  FullShape full() const;

 private:
  FullShape sizes_{};
  int rank_ = 0;
};

// The element strides of a tensor with a `gap` after each pixel, and 0 on the axes of size 1.
FullShape broadcast_strides(const Shape& shape, int64_t gap);

std::string text_of(const Shape& shape);

}  // namespace onnxfuse

// Division by a run-time constant as a multiply and a shift. Exact for values below 2^31.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace onnxfuse {

class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(uint32_t(value)) {
    while ((uint64_t{1} << shift_) < value_) ++shift_;
    multiplier_ = uint32_t((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1);
  }

  ONNXFUSE_PORTABLE int value() const { return int(value_); }

#ifdef __CUDACC__
  __device__ int divide(int x) const { return int((__umulhi(x, multiplier_) + x) >> shift_); }

  // Replaces `x` by the quotient, and returns the remainder.
  __device__ int peel(int& x) const {
    const int quotient = divide(x), remainder = x - quotient * int(value_);
    x = quotient;
    return remainder;
  }
#endif

 private:
  uint32_t value_ = 1, multiplier_ = 1, shift_ = 0;
};

}  // namespace onnxfuse

// The one list of a convolution's tensors.
#pragma once

#include <iterator>
#include <string_view>

#include "ops/conv.hpp"

namespace onnxfuse {

enum class Operand {
  kX,
  kW,
  kB,
  kZ,
  kScale,
  kShift,
  kSlope,
  kSlope2,
  kInputScale,
  kInputShift,
  kInputGate,
  kY
};

// Indexed by Operand, as docs/ops.md has them.
inline constexpr std::string_view kOperandNames[] = {
    "X",     "W",      "B",           "Z",           "scale",      "shift",
    "slope", "slope2", "input_scale", "input_shift", "input_gate", "Y"};
inline constexpr int kOperands = int(Operand::kY) + 1;
static_assert(std::size(kOperandNames) == kOperands);

// A null address leaves its operand out.
struct ConvBuffers {
  const void* addresses[kOperands] = {};

  const void*& operator[](Operand operand) { return addresses[int(operand)]; }
  template <class T = void> ONNXFUSE_PORTABLE const T* get(Operand operand) const {
    return static_cast<const T*>(addresses[int(operand)]);
  }
  template <class T = void> ONNXFUSE_PORTABLE T* output() const {
    return const_cast<T*>(get<T>(Operand::kY));
  }
};

struct Extent {
  DataType type;
  int64_t elements;  // gaps included; 0 for an operand that the problem has no use for

  int64_t bytes() const { return elements * size_of(type); }
};

// The most memory that an operand spans.
Extent extent_of(const ConvProblem& problem, Operand operand);

// What ConvProblem::aligned must be.
bool all_aligned(const ConvProblem& problem, const ConvBuffers& buffers);

}  // namespace onnxfuse

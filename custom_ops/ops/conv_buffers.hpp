// The one list of a convolution's tensors.
#pragma once

#include <iterator>
#include <string_view>

#include "core/device.hpp"
#include "ops/bytes/requantize.hpp"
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
  kInputNorm,  // float32 [batch, 2, channels]: the scales, then the shifts
  kFrequency,
  kFrequency2,
  kInputSlope,
  kInputFrequency,
  kSampleScale,  // these two only in a step that makes a norm
  kSampleShift,
  kWScale,
  kBorderB,
  kY
};

// Indexed by Operand, as docs/ops.md has them.
inline constexpr std::string_view kOperandNames[] = {"X",
                                                     "W",
                                                     "B",
                                                     "Z",
                                                     "scale",
                                                     "shift",
                                                     "slope",
                                                     "slope2",
                                                     "input_scale",
                                                     "input_shift",
                                                     "input_gate",
                                                     "input_norm",
                                                     "frequency",
                                                     "frequency2",
                                                     "input_slope",
                                                     "input_frequency",
                                                     "sample_scale",
                                                     "sample_shift",
                                                     "W_scale",
                                                     "border_B",
                                                     "Y"};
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

// What remains of a problem once its input is dense, channels-last, of the weights' type and past
// the prologue. If it pads_with_input(), that input also holds the margins of each axis.
ConvProblem with_prepared_input(ConvProblem problem);

// A problem's store as a step of its own. Of the problem, only the batch, the filters, the output's
// sizes and gap, the store, and the weights' and the output's types count.
struct ResultStore {
  ConvProblem problem;
  const void* result = nullptr;  // dense, with every filter, and of the weights' type
  void* output = nullptr;

  double bytes() const;
  // The same step, for an output of bytes.
  Requantize as_requantize() const;
};

const char* run_on_cpu(const ResultStore& step);
const char* run_on_gpu(const ResultStore& step, const Device& device, cudaStream_t stream);

}  // namespace onnxfuse

// Convolutions of a few channels to many filters, such as a transformer's patches.
//
// The other stems read their input again for every 64 filters, and hold all of those filters'
// weights. Here one pass writes each output pixel's window as a row of a matrix, and the planner's
// best kernel multiplies that as a 1x1 convolution. Where a window is no multiple of 16 bytes, the
// same pass copies the weights to rows of the matrix's length.
#pragma once

#include "kernels/stem/source.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::unfold {

// A thread keeps to one pair of columns, and a block to kRows rows.
inline constexpr int kThreads = 128, kRows = 8;

struct Params {
  stem::Source source;
  const void* weights;
  void *matrix, *padded_weights;
  Divisor channels, outputs[3];
  int length, pitch;    // of a window, and of a row
  int pixels, filters;  // the latter that are copied
  int pixel_blocks;     // any further ones copy the weights
};

using Function = void (*)(Params);
Function function_for(DataType type);

struct Variant {};

struct Schedule {
  ConvProblem product;
  size_t matrix_bytes, weight_bytes;  // the start of the workspace
  size_t workspace_bytes;
};

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::unfold

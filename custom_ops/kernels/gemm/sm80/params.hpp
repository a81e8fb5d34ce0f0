// The parameters and variants of the general implicit-GEMM kernel.
#pragma once

#include "core/data_type.hpp"
#include "kernels/epilogue/stage.hpp"
#include "kernels/gemm/walk.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm80 {

inline constexpr int kRowBytes = 64;  // of the sum, per stage

// Turing loads one stage to registers while it multiplies another.
constexpr int stages_on(bool turing) { return turing ? 2 : 4; }

// Shared memory starts with each row's origin and output pixel, and the stages follow.
inline constexpr int kTableRowBytes = 5 * sizeof(int);

struct Params {
  OutputStage out;
  const void *input, *weights;
  AxisWalk axes[3];
  int transposed, batch, channels, group_filters, aligned_output;
  int paired_loads;  // without vectors, two 16-bit elements still move at once
  Divisor group_channels, tiles_per_group, groups;
  int length;  // of a phase's sum
  int64_t filter_elements;
};

struct Variant {
  DataType type;
  int rows, columns, threads;
  bool vectors;  // loads 16 bytes at a time
  bool exact;    // true float32
  void (*function)(Params);
};

struct Schedule {
  Params params;  // without buffers
  int blocks, shared_bytes;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm80

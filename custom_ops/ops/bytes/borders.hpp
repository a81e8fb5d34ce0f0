// Padding that stands for a zero point. The kernels pad with the byte 0, and make up for it by
// adding to each sum the row of `border_B` for the taps that its pixel has in the padding.
// Row 0 is for none, and is never read.
#pragma once

#include "ops/conv.hpp"

namespace onnxfuse {

// How many counts of taps in the padding one end of an axis has rows for, from 0 on.
ONNXFUSE_PORTABLE int64_t border_counts(const Axis& axis) { return axis.kernel / 2 + 1; }

inline int64_t border_rows(const ConvProblem& problem) {
  int64_t rows = 1;
  for (const Axis& axis : problem.axes) rows *= border_counts(axis) * border_counts(axis);
  return rows;
}

// Whether every pixel has a row.
inline bool has_border_rows(const ConvProblem& problem) {
  for (int i = 0; i < 3; ++i) {
    const auto [before, after] = problem.margins(i);
    const int64_t reach = problem.axes[i].kernel / 2 * problem.axes[i].dilation;
    if (before > reach || after > reach) return false;
  }
  return true;
}

ONNXFUSE_PORTABLE int64_t border_row(const ConvProblem& problem, const int64_t (&at)[3]) {
  int64_t row = 0;
  ONNXFUSE_ROLLED
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = problem.axes[i];
    const int64_t first = at[i] * axis.stride - axis.pad;
    const int64_t last = first + (axis.kernel - 1) * axis.dilation;
    for (const int64_t outside : {-first, last + 1 - axis.input})
      row = row * border_counts(axis) + (outside > 0 ? ceil_div(outside, axis.dilation) : 0);
  }
  return row;
}

}  // namespace onnxfuse

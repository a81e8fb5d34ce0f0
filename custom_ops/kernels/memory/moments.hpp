// A norm's statistics in parts, as any kernel may gather them, and the step that finishes them.
#pragma once

#include "ops/norm_statistics.hpp"

namespace onnxfuse {

// The sums of x - pivot and of its square. They do not cancel if the pivot is near the values.
// With a count of 0 the other members are ignored.
struct alignas(16) PartialSums {
  float count, pivot, sum, squares;
};

struct Partials {
  PartialSums* sums;  // [N][C / width][parts]
  int64_t parts;
  int width;  // neighbouring channels in one entry; it divides a group's
};

// Joins the parts in a fixed order, and writes the norm. It may overwrite them, and does not read
// the statistics' input.
void finish_norm(const NormStatistics& statistics, const Partials& partials, const Device& device,
                 cudaStream_t stream);

}  // namespace onnxfuse

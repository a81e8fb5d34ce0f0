// How many clusters a Hopper GPU holds at once.
#pragma once

#include <algorithm>
#include <bit>

#include "plan/cost.hpp"

namespace onnxfuse::cost {

// With one block on each multiprocessor. A cluster lies within one of the chip's groups of at most
// 18, so some are left over. For 132, the driver reports 39 clusters of 3 and 17 of 6.
inline int clusters_at_once(int size, const Device& device) {
  const int all = device.multiprocessors;
  if (size <= 2) return all / size;
  return std::max(
      std::has_single_bit(unsigned(size)) ? all * 10 / 11 / size : all / size - all / 26, 1);
}

}  // namespace onnxfuse::cost

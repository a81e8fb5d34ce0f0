// The parameters of Hopper's kernel for chains.
#pragma once

#include <algorithm>

#include "kernels/chain/layers.hpp"
#include "kernels/gemm/sm90/params.hpp"

namespace onnxfuse::sm90_chain {

// Terms of a sum whose input comes from memory, over the positions of the head's walk.
struct Far {
  CUtensorMap input, weights;
  int pieces, strides[2];
};

struct Params {
  sm90::Params head;  // also the walk and the rings of a chain without one
  chain::Layers layers;
  CUtensorMap body_weights, tail_weights;  // for the terms that are made on the chip
  Far body_far[2], tail_far;
  sm90::Prefetch prefetches[2];
};

// Registers decide how many consumer warpgroups a block can have.
constexpr int most_warpgroups(int head_columns, int tail_columns) {
  const int columns = std::max(head_columns, tail_columns);
  return columns == 64 ? 4 : columns == 128 ? 3 : 2;
}

// What a compiled kernel fixes.
struct Instance {
  DataType type;
  int head_columns, tail_columns;
  Versions<Params> versions;
};

inline constexpr chain::Widths kWidths[] = {{64, 64}, {64, 128}, {128, 128}, {128, 256}};

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance);

}  // namespace onnxfuse::sm90_chain

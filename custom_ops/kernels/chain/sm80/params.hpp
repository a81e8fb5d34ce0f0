// The parameters of the portable kernel for chains. A unit is 16 bytes.
#pragma once

#include "kernels/chain/layers.hpp"
#include "kernels/gemm/pipeline/params.hpp"

namespace onnxfuse::sm80_chain {

// A piece of a sum's terms. Units before the first or after the last count as zeros.
struct Weights {
  const void* data;
  int filter_units, first_unit, units;
};

// Terms whose input comes from memory.
struct Far {
  const void* input;
  int pieces, units, pitch;
  int height, width, strides[2];
};

struct Params {
  sm80_gemm::Params head;  // also the rows of a chain without one
  int halo;
  chain::Layers layers;
  // A warp holds the pieces of these, and then those that the head makes.
  Far far[3];
  int held_pieces, body_steps;
  Weights body_weights[chain::kMostBodySteps], tail_weights, far_tail_weights;
  // The held pieces and the ring of weights take the place of the head's rings.
  int stages, ring_offset, slots_offset, factors_offset;
};

inline constexpr int kRows = 64, kWarps = kRows / chain::kWarpRows;  // of a block

// Of the head's stages.
constexpr int row_bytes_for(int element_bytes, int head_columns) {
  return element_bytes == 2 && head_columns == 64 ? 128 : 64;
}

// The threads on a multiprocessor, which set the registers of each.
constexpr int most_threads(int tail_columns, bool turing) {
  return tail_columns == 64 && !turing ? 512 : 256;
}

// What a compiled kernel fixes.
struct Instance {
  DataType type;
  int head_columns, tail_columns;
  void (*function)(Params);
};

inline constexpr chain::Widths kWidths[] = {{64, 64}, {64, 256}, {128, 256}};

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance);

}  // namespace onnxfuse::sm80_chain

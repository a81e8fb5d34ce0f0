// The parameters of the Hopper implicit-GEMM kernel.
#pragma once

#include <cuda.h>

#include "core/data_type.hpp"
#include "kernels/device/ring.hpp"
#include "kernels/epilogue/byte_stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm90 {

struct Prefetch {
  const char* data;
  int64_t bytes, block_bytes;
};

// The consumers, the two rings that feed them, and the rest of a block's shared memory.
struct Rings {
  int warpgroups, partners;  // the latter read each stage along with the first
  uint32_t descriptor;       // the upper half of tile_descriptor(row_bytes)
  int row_bytes, chunk_channels;
  int input_stages, input_stage_bytes, copy_bytes;
  int weight_stages, weight_stage_bytes, resident_weights;
  int prefetches_residual;
  int weights_offset, residuals_offset, exchange_offset, affine_offset, barriers_offset;
};

struct Params : Rings {
  CUtensorMap input, weights;
  CUtensorMap side_input, side_weights;  // the gate, or the shortcut and its weights
  OutputStage out;

  int halo, scatters, split_shift, tile_rows;
  int tiles, clusters, copies, steps_per_copy;
  int main_copies;           // those after them are the shortcut's
  int row_origin, row_step;  // where the first row of tiles starts, and the way to the next
  Divisor tiles_n, tiles_per_group, copies_per_chunk;
  int group_channels, group_filters, pixels, planes;
  int isolated_groups;

  int rank;                      // the arrays are width first
  Divisor walked[3], kernel[3];  // the latter counts only the taps that have their own copy
  int lower[3], stride[3], dilation[3];
  int shortcut_stride[2];
  // With a halo: the taps in a row, the way to the next one, and the extra at the end of the row.
  int tap_columns, tap_step, tap_row_step;
  int odd_phase_offset;  // in a stage, or 0 if the copy has one phase

  int last_chunk, last_products;
  RingPosition input_skip, weight_skip;  // one tile's length

  int constant_weights;
  Prefetch prefetches[2];  // the weights and the shortcut's

  const float *input_scale, *input_shift;
  Clamp input_clamp;
  int gated;
  Divisor area;

  ByteStage bytes, side_bytes;
  int resident_products;
  // In int8 the shortcut's copies come first. These of them have a loop of their own: all if they
  // are a sum of their own or the others have a halo, and otherwise none.
  int leading_copies;

  Repertoire needs(bool has_prologue) const {
    const bool is_rare = scatters || (has_prologue && !gated && !input_clamp.is_relu());
    return out.needs() | (is_rare ? knows::kRare : 0);
  }
};

// Registers decide how many warpgroups a multiprocessor holds: four of these, or else two.
constexpr bool is_light(int element_bytes, int rows, int columns, bool prologue) {
  return (rows * columns <= 64 * 64 || (element_bytes == 1 && rows == 64 && columns == 128)) &&
         !prologue;
}

// What a compiled kernel fixes.
struct Instance {
  DataType type;
  int rows, columns;  // of one consumer warpgroup's tile
  bool prologue;      // transforms the input in registers
  Versions<Params> versions;
  constexpr int sums() const { return rows * columns / 128; }  // per thread
  bool is_light() const { return sm90::is_light(size_of(type), rows, columns, prologue); }
};

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance);

}  // namespace onnxfuse::sm90

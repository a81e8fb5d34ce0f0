// The parameters of the Hopper implicit-GEMM kernel, and the layout of its shared memory.
#pragma once

#include "kernels/device/pairs.cuh"
#include "kernels/device/sm90/primitives.cuh"
#include "kernels/epilogue/general.cuh"
#include "kernels/gemm/sm90/schedule.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90 {

struct Prefetch {
  const char* data;
  int64_t bytes, block_bytes;
};

struct Params {
  CUtensorMap input, weights;
  CUtensorMap side_input, side_weights;  // the gate, or the shortcut and its weights
  OutputStage out;

  int warpgroups, paired, halo, scatters, split_shift, tile_rows;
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

  uint32_t descriptor;  // the upper half of tile_descriptor(row_bytes)
  int row_bytes, chunk_channels, last_chunk, last_products;
  int input_stages, input_stage_bytes, copy_bytes;
  int weight_stages, weight_stage_bytes, resident_weights;
  RingPosition input_skip, weight_skip;  // one tile's length
  int prefetches_residual;
  int weights_offset, residuals_offset, exchange_offset, affine_offset, barriers_offset;

  int constant_weights;
  Prefetch prefetches[2];  // the weights and the shortcut's

  const float *input_scale, *input_shift;
  Clamp input_clamp;
  int gated;
  Divisor area;
};

struct Shared {
  char *inputs, *weights, *residuals;
  float4 *exchange, *affine;
  Barrier *turn, *exchanged, *input_full, *weight_full, *input_empty, *weight_empty;
  Barrier* spare;  // takes arrivals that mean nothing, which is quicker than a test

  __device__ __forceinline__ Shared(char* base, const Params& p)
      : inputs(base),
        weights(base + p.weights_offset),
        residuals(base + p.residuals_offset),
        exchange(reinterpret_cast<float4*>(base + p.exchange_offset)),
        affine(reinterpret_cast<float4*>(base + p.affine_offset)),
        turn(reinterpret_cast<Barrier*>(base + p.barriers_offset)),
        exchanged(turn + 2),
        input_full(exchanged + 1),
        weight_full(input_full + p.input_stages),
        input_empty(weight_full + p.weight_stages),
        weight_empty(input_empty + p.input_stages),
        spare(weight_empty + p.weight_stages) {}
};

// This block's part of the work: every `clusters`th tile, and a range of each tile's copies.
struct Share {
  int first_tile, rank, begin, end;

  __device__ __forceinline__ explicit Share(const Params& p)
      : first_tile(blockIdx.x >> p.split_shift),
        rank(blockIdx.x - (first_tile << p.split_shift)),
        begin(p.copies * rank >> p.split_shift),
        end(p.copies * (rank + 1) >> p.split_shift) {}
};

struct Tile {
  int first_row, group, first_filter;
  int tap = 0;  // of a transposed convolution, whose taps take the place of groups

  __device__ __forceinline__ Tile(const Params& p, int index, int columns) {
    group = p.tiles_n.peel(index);
    first_filter = p.tiles_per_group.peel(group) * columns;
    if (p.scatters) tap = group, group = 0;
    first_filter += group * p.group_filters;
    first_row = p.row_origin + index * p.row_step;
  }
};

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance, void (*kernel)(Params));

}  // namespace onnxfuse::sm90

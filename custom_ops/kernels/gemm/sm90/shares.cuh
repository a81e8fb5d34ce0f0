// A block's shared memory, and its part of the work, in the Hopper implicit-GEMM kernel.
#pragma once

#include "kernels/device/sm90/primitives.cuh"
#include "kernels/gemm/sm90/params.hpp"

namespace onnxfuse::sm90 {

struct Shared {
  char *inputs, *weights, *residuals;
  float4 *exchange, *affine;
  Barrier *turn, *exchanged, *input_full, *weight_full, *input_empty, *weight_empty;
  Barrier* spare;  // takes arrivals that mean nothing, which is quicker than a test

  __device__ __forceinline__ Shared(char* base, const Rings& p)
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

  // One arrival fills a stage, and each warp that reads it arrives to empty it.
  __device__ __forceinline__ int arrivals_at(const Barrier* barrier, const Rings& p) const {
    return barrier >= input_empty ? 4 + 4 * p.partners : barrier < exchanged ? 4 : 1;
  }
};

__device__ __forceinline__ void start_barriers(const Shared& shared, const Rings& p, int warp) {
  onnxfuse::start_barriers(shared.turn, shared.spare, warp,
                           [&](const Barrier* barrier) { return shared.arrivals_at(barrier, p); });
}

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

// The output pixel of a position in the walk, or -1.
__device__ __forceinline__ int pixel_at(const Params& p, int row) {
  if (!p.halo) return row < p.pixels ? row : -1;
  const int x = p.walked[0].peel(row), y = p.walked[1].peel(row);
  const int width = p.out.extents[2].value(), height = p.out.extents[1].value();
  return x < width && y < height && row < p.planes ? (row * height + y) * width + x : -1;
}

}  // namespace onnxfuse::sm90

// A whole mobile block in one kernel: a 1x1 expansion if it has one, a depthwise filter, and a 1x1
// projection. Neither wide tensor leaves the chip.
//
// A block keeps all three layers' weights for a slice of the wide channels in shared memory. For
// each tile, its warps first take chunks of the slice through the expansion and the filter, and
// then share out the projection. The blocks of a cluster have the slices of one tile.
#pragma once

#include <span>

#include "kernels/depthwise/tiling.hpp"

namespace onnxfuse::mobile {

using depthwise::reach;

inline constexpr int kChunk = 16;  // of the wide channels, which a warp takes at once
inline constexpr int kGroup = 32;  // of the projection's filters, likewise
// Eight channels of the 16 pixels of a product.
inline constexpr int kLineBytes = 16 * 16;
// A lane's eight filters of one pixel are a run. This is a warp's runs, as partial sums.
inline constexpr int kRunsBytes = 32 * 8 * sizeof(float);

// What registers allow.
constexpr int warps_per_sm(int size, int stride, int rows, bool hopper) {
  return !hopper || size > 3 || rows * stride > 4 ? 16 : 20;
}
// Turing, which loads through registers, has too few for these.
constexpr bool needs_async_copy(int stride, int rows) { return stride * rows > 7; }
// Only short tiles gain by a cluster.
constexpr bool may_split(int size, int stride, int rows) {
  return rows <= 2 && reach(rows, size, stride) <= 5;
}
// The rows of a tile that a warp projects at once.
constexpr int rows_at_once(int rows) { return rows < 2 ? rows : 2; }
// Eight channels of a tile's input. The skew spreads a pixel's channels over the banks.
constexpr int plane_bytes(int rows, int size, int stride) {
  return reach(rows, size, stride) * stride * kLineBytes + 16;
}
// A channel's taps have a word each.
constexpr int taps_bytes(int size) { return round_up(size * size * 4, 16); }

// The samples of a strip lie side by side, and neighbours share the padding between them. A tile
// reads 16 * stride columns of a strip, and makes up to 16, so a map of any width fills its tiles.
struct Strips {
  int batch, samples;  // the latter in a strip
  int height, width, output_height, output_width, pad_top, pad_left;
  Divisor period, output_period;  // columns from one sample to the next
  int advance;                    // the columns that a tile makes
  Divisor tiles_x, tiles_y;       // of a strip
  int tiles, backwards;
};

struct Layer {
  const void* weights;
  const float* bias;
  CommonEpilogue epilogue;
  int weights_offset, bias_offset;
  int pitch;       // bytes from one filter's weights to the next, in shared memory
  Divisor pieces;  // of 16 bytes, in those
};

struct Params {
  Strips strips;
  const void* input;
  int input_channels, input_pitch;
  int64_t row_step;  // bytes, in the input
  Divisor planes;    // of a tile's input
  int products;      // of the expansion, or 0 without one
  int channels, slice;
  int groups;     // of the projection
  Divisor split;  // the blocks of a cluster
  int tile_step, stages, stage_bytes;
  int constant_weights;
  int filtered_offset, counter_offset;
  Layer expand, filter, project;
  OutputStage out;
};

struct Instance {
  DataType type;
  int size, stride, rows;
  Versions<Params> versions;  // the lean ones are compiled for Hopper alone, to save space
};

std::span<const Instance> instances();

}  // namespace onnxfuse::mobile

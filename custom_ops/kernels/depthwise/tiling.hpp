// How a depthwise kernel on tensor cores walks its tiles, however it loads and stores them.
#pragma once

#include "kernels/epilogue/stage.hpp"

namespace onnxfuse::depthwise {

// A tile is two strips of 8 columns by kRows rows: side by side, or from two samples. With a
// dilation its pixels are that far apart, in the input and the output alike.
struct Tiling {
  OutputStage out;
  const void* weights;
  float* sums;  // null, or each tile's sum of results by [sample, tile, channel]
  int constant_weights, group_channels, batch, pad_top, pad_left;
  int row_bytes;  // of a pixel in shared memory: 16 for each warp
  int stacked;    // the strips are from two samples
  int box_width, box_height, box_pixels;
  Divisor slabs, tiles_x, tiles_y;
  Divisor dilation, multiplier;  // the latter is filters for each input channel
  int tiles, tile_step;          // of one slab of channels, and between those of one block
  int run;                       // if not 0, a block takes this many neighbouring tiles instead
  int backwards;
  int stages;
};

// The inputs that a line of outputs reads.
constexpr int reach(int outputs, int size, int stride) { return (outputs - 1) * stride + size; }

}  // namespace onnxfuse::depthwise

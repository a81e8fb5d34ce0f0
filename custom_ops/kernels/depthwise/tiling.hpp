// How a depthwise kernel on tensor cores walks its tiles, however it loads and stores them.
#pragma once

#include "core/data_type.hpp"
#include "kernels/epilogue/stage.hpp"

namespace onnxfuse::depthwise {

enum class Form {
  kPlain,      // up to 8 channels in a group
  kWide,       // 16
  kRectified,  // as kPlain, with a Relu on the input
  kExpanded,   // as kPlain, and the input is made on the spot by a 1x1 convolution
  kBytes,      // up to 16, in int8
};

// What a kernel is compiled for.
struct Shape {
  DataType type;
  Form form;
  int size, stride, rows;
  bool stacked;  // fixed for kExpanded only
};

// The input's size, and the same with the trailing padding.
struct Borders {
  int height, width, padded_height, padded_width;
};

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

  int tiles_per_sample() const { return tiles_x.value() * tiles_y.value(); }
};

// The inputs that a line of outputs reads.
constexpr int reach(int outputs, int size, int stride) { return (outputs - 1) * stride + size; }

}  // namespace onnxfuse::depthwise

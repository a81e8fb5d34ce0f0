// The parameters and tiles of the tensor-core depthwise kernels.
#pragma once

#include "kernels/device/sm90/primitives.cuh"
#include "kernels/epilogue/general.cuh"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90_depthwise {

enum class Form {
  kPlain,      // up to 8 channels in a group
  kWide,       // 16
  kRectified,  // as kPlain, with a Relu on the input
  kExpanded,   // as kPlain, and the input is made on the spot by a 1x1 convolution
};

// The 1x1 convolution's input and weights lie in chunks of channels, one after the other.
struct Expand {
  CUtensorMap weights;
  const float* bias;
  CommonEpilogue epilogue;
  int row_bytes, chunks, products;
  int input_chunk_bytes, weight_chunk_bytes;
  int input_chunk_step, weight_chunk_step;  // of a descriptor, from one chunk's end to the next
  int weights_offset, planes_offset, bias_offset;
  int height, width, padded_height, padded_width;  // with the trailing padding only
};

// A tile is two strips of 8 columns by kRows rows: side by side, or from two samples. With a
// dilation its pixels are that far apart, in the input and the output alike.
struct Params {
  CUtensorMap input, output;
  Expand expand;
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
  int stages, stage_bytes, copy_bytes, staging_bytes;
  int staging_offset, barriers_offset;
};

struct Origin {
  int x, y, sample;
  int index;  // among the sample's tiles

  __device__ __forceinline__ Origin(const Params& p, int tile, int rows) {
    if (p.backwards) tile = p.tiles - 1 - tile;
    const int column = p.tiles_x.peel(tile), row = p.tiles_y.peel(tile);
    x = column * (16 >> p.stacked), y = row * rows, sample = tile << p.stacked;
    index = row * p.tiles_x.value() + column;
  }

  // Neighbouring tiles interleave. kExpanded never calls this.
  __device__ __forceinline__ Origin dilated(const Params& p, int rows) const {
    Origin origin = *this;
    if (const int dilation = p.dilation.value(); dilation > 1) {
      int column = x >> (4 - p.stacked), row = y / rows;
      origin.x = p.dilation.peel(column), origin.y = p.dilation.peel(row);
      origin.x += column * dilation * (16 >> p.stacked), origin.y += row * dilation * rows;
    }
    return origin;
  }
};

struct Instance {
  DataType type;
  Form form;
  int size, stride, rows;
  bool stacked;  // fixed for kExpanded only
};

// The inputs that a line of outputs reads.
constexpr int reach(int outputs, int size, int stride) { return (outputs - 1) * stride + size; }

// What registers allow.
constexpr int warpgroups_per_sm(int size) { return size == 3 ? 6 : 4; }

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance, void (*kernel)(Params));

}  // namespace onnxfuse::sm90_depthwise

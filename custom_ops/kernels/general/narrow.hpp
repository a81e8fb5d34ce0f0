// Convolutions with few filters in a group: heads, and groups too small for a GEMM's tile.
//
// A block keeps one group's weights. Its tiles are runs of consecutive pixels, and all that a tile
// reads is copied to shared memory at once, a pixel to a slot. Each tap is then a fixed number of
// slots further on, and a tap in the padding reads zeros instead. A unit is 16 bytes of the sum.
#pragma once

#include <vector_types.h>

#include "core/data_type.hpp"
#include "kernels/epilogue/stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::narrow {

inline constexpr int kWarps = 4, kThreads = 32 * kWarps, kMaxColumns = 32;

struct AxisWalk {
  Divisor positions, kernel, dilation;
  int input, stride, pad;
};

// A transposed convolution is a 1x1 one with a column for each tap and filter, in that order.
struct Params {
  OutputStage out;
  const void *input, *weights;
  AxisWalk y, x;
  Divisor spread_y, spread_x;  // the taps of a transposed convolution
  int pixels, input_pixels, input_pitch;
  int constant_weights, aligned_output, backwards;
  Divisor groups, group_filters, column_tiles;
  int columns, tile_columns;  // of a group, and of a block
  int tiles, tile_step;       // of a group, and between those of one block
  Divisor pixel_units;
  int units, steps;  // a step is two units
  // Each row of taps starts `band` slots after the last. On a wide image, they are copied apart.
  int band, bands_apart;
  int weights_offset, slots_offset, staging_offset;
  int weight_pitch, slot_pitch;  // odd numbers of units, which keeps ldmatrix free of conflicts
};

// Where a unit of the sum lies from a pixel's first slot, and the bits of its row and its column.
struct alignas(8) Tap {
  int offset;
  uint32_t bits;
};

// The start of shared memory. A Tap for each unit follows.
struct alignas(16) Header {
  uint4 zeros;
  float bias[kMaxColumns];
};

// Floats in a row of staged sums. The first after the sums holds the row's output pixel.
constexpr int staging_pitch(int tile_columns) { return tile_columns + 4; }

// What registers allow.
constexpr int blocks_per_sm(int rows) { return rows > 128 ? 4 : 6; }

struct Variant {
  DataType type;
  int rows;
  Versions<Params> versions;
};

struct Schedule {
  Params params;  // without buffers
  int slots, blocks, shared_bytes;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::narrow

// Convolution of a few input channels, read in the user's own layout and type.
//
// Rows of three channels are too short for TMA or cp.async, so a block copies a tile of the input
// to shared memory itself, as planes of 32-bit words: a word is one float, or two 16-bit channels.
// The sum runs over (plane, tap) words, which each thread gathers into registers through a table of
// offsets. Depth taps count as further planes.
#pragma once

#include <vector_types.h>

#include "core/data_type.hpp"
#include "core/family.hpp"
#include "kernels/epilogue/stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::stem {

inline constexpr int kThreads = 128;

struct Params {
  OutputStage out;
  const void *input, *weights;
  int float_input, constant_weights, channels;
  int64_t sample_stride;
  int channel_stride, pixel_stride;  // within a sample
  int input_size[3], stride[3], dilation[3], pad[3];
  Divisor kernel[3], channel_words;
  int words, products;              // of one filter; eight words make a product
  int width_shift;                  // a tile is 2^width_shift outputs wide
  Divisor tile_width, tile_height;  // of the input that it reads
  int plane_words, planes;
  Divisor tiles_x, tiles_y;
  int tiles;
};

struct Variant {
  Family family;  // whose instructions it uses
  DataType type;
  int rows, columns;
  int blocks_per_sm;  // that its registers allow
  void (*function)(Params);
};

struct Schedule {
  Params params;  // without buffers
  int blocks_per_sm, shared_bytes;
  dim3 grid;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::stem

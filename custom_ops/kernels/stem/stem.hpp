// Convolution of a few input channels, read in the user's own layout and type.
//
// Rows of three channels are too short for TMA or cp.async, so a block copies a tile of the input
// to shared memory itself, as planes of 32-bit words: a word is one float, or two 16-bit channels.
// The sum runs over (plane, tap) words, which each thread gathers into registers through a table of
// offsets. A plane holds a slice for each of the depth's taps.
#pragma once

#include <vector_types.h>

#include "core/data_type.hpp"
#include "core/family.hpp"
#include "kernels/epilogue/stage.hpp"
#include "kernels/memory/moments.hpp"
#include "kernels/stem/source.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::stem {

inline constexpr int kThreads = 128;

struct Params {
  OutputStage out;
  Source source;
  const void* weights;
  int constant_weights, channels;
  int words, products;              // of one filter; eight words make a product
  int width_shift;                  // a tile is 2^width_shift outputs wide
  Divisor tile_width, tile_height;  // of the input that it reads
  int plane_words, planes;
  int lines;  // its columns, and the rows of all its slices
  Divisor tiles_x, tiles_y;
  // For a norm, each sample has its own blocks, and each warp makes a part of its statistics.
  PartialSums* partials;
  int tiles;  // of all samples, or of one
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
  int parts;  // of a norm's statistics, for each sample and filter
  size_t workspace_bytes;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::stem

// Convolutions with a few filters in all, such as a network's last one.
//
// Three filters would leave most of a tensor core idle, so each tap of each filter has a column of
// its own. A block multiplies a tile of input pixels by all the columns, and an output is the sum
// of its taps' columns, each taken at that tap's pixel. The input goes from global memory through
// the prologue straight to the products.
//
// Where a plane of taps has too many columns, only a row of them takes columns. The rows of the
// window then join the channels in the sum, and a warp's rows of pixels slide down past them. So do
// the depth's taps, for which the pixels are read again.
#pragma once

#include <vector_types.h>

#include "kernels/epilogue/stage.hpp"
#include "ops/conv.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::head {

inline constexpr int kStripPixels = 16;  // a warp holds a few strips of neighbouring pixels
inline constexpr int kChunkBytes = 64;   // of a pixel, in one step of the sum
inline constexpr int kMaxColumns = 64;

// How tiles cover the height or the width. A tile's own positions count from its first.
struct AxisWalk {
  int input, output;
  int first_input, last_input;  // that any output reads, padding included
  int first_output;             // of the first tile, which may start ahead of the output
  int step;                     // in input positions, from tile to tile
  Divisor tiles, outputs;       // the latter of one tile
  // Output v has the taps v % spread, v % spread + spread and so on. The first reads position
  // v / spread + lead, and each of the others `distance` further.
  Divisor spread, taps;
  int lead, distance;
};

// The start of shared memory. The weights, the sums, the input's scale and shift and each
// position's source pixel follow.
struct alignas(16) Header {
  int64_t offsets[kMaxColumns];  // of each filter in the output
  float bias[kMaxColumns];
};

struct Params {
  OutputStage out;
  const void *input, *weights;
  const float *input_scale, *input_shift, *input_slope, *input_frequency;
  int64_t scale_stride;  // from one sample's scale and shift to the next's
  Activation input_activation;
  int common_prologue, uncommon_prologue;
  int constant_weights, backwards, transposed, float_output;
  PadMode pad_mode;
  int channels, input_pitch, window;  // the last counts all taps
  AxisWalk y, x;
  int depth_input, depth_taps, depth_pad, depth_dilation;
  Divisor depth_stride;
  Divisor slides, chunks;  // rows of taps in the sum, and steps for each
  int filters;             // that are stored
  Divisor block_filters;
  Divisor warps_x, tile_width;
  int warp_width;
  int strip_step;  // in positions, from one of a warp's strips to the next
  int positions;   // of a tile, with the rows that slide in
  int tiles;
  int sums_offset, affine_offset, sources_offset, sums_pitch;
  Divisor shuffled_filters, shuffle[3];
  // In the output: a sample, a step of the convolution along each axis, a step within a shuffled
  // block along each, and a channel.
  int64_t sample_stride, strides[3], shuffle_strides[3], channel_stride;
};

// The strips that registers allow a warp, and the warps that they allow a multiprocessor.
constexpr int strips_for(int columns) { return columns > 32 ? 2 : 4; }
constexpr int warps_per_sm(int columns) { return columns == 32 ? 12 : 16; }

// The input activations that have straight code. The others share one loop, and cannot slide.
constexpr bool is_common(ActivationKind kind) {
  using enum ActivationKind;
  return kind == kIdentity || kind == kRelu || kind == kLeakyRelu || kind == kSilu;
}

struct Variant {
  DataType type;
  int columns;
  void (*function)(Params);
  int warps;
  bool slides;
};

struct Schedule {
  Params params;  // without buffers
  dim3 grid;
  int shared_bytes;
};

// Adds a function with each count of warps, with and without sliding rows.
void add_variants(KernelTable& table, DataType type, int columns, void (*function)(Params));

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::head

// A whole mobile block on a small map, gate included. Only its input and its result touch memory.
//
// A cluster takes one sample, and each of its warpgroups 64 of the wide channels. It expands them,
// and filters them where they lie. Each block then projects its own channels, and the blocks add
// up those partial sums.
#pragma once

#include <span>

#include "kernels/depthwise/gate.hpp"
#include "kernels/depthwise/tiling.hpp"
#include "kernels/gemm/sm90/params.hpp"

namespace onnxfuse::sm90_sample {

inline constexpr int kGroup = 64;  // a warpgroup's channels, and those of a row of weights
inline constexpr int kRowBytes = 2 * kGroup;
inline constexpr int kFilters = 32;  // of one of the projection's products
// A lane's eight filters of one pixel are a run. This is a warp's runs, as partial sums.
inline constexpr int kRunsBytes = 32 * 8 * sizeof(float);
inline constexpr int kMostHidden = 256;
// What the expansion and the filter may have, besides a clamp.
inline constexpr Repertoire kWideCurves = knows::kSilu | knows::kHardSwish;
// The pixels of a row, as depthwise::repair() counts them. No tile reads so many.
inline constexpr int kRowPitch = 64;

// The smallest maps have the most channels, and need the fewest registers.
constexpr bool is_small(int stride, int rows) { return stride * rows <= 4; }
constexpr int warpgroups_of(int stride, int rows) { return is_small(stride, rows) ? 6 : 4; }
// The products whose sums a warpgroup can hold.
constexpr int most_products(int stride, int rows) { return is_small(stride, rows) ? 2 : 4; }
// The pixels that a warpgroup expands at once.
constexpr int pixels_at_once(int stride, int rows) {
  return is_small(stride, rows) ? 64 : rows == 8 ? 128 : 112;
}

// The start of shared memory.
struct Header {
  uint8_t zeros[128];  // which the filter reads for its padding
  uint64_t input_full, projection_full, expanded, hidden_inbox, sums_inbox, weights_full[7];
  uint16_t hidden[kMostHidden];
};

struct Params {
  Divisor split;  // the blocks of a cluster
  int groups;     // of the whole layer
  int height, width, area, output_area;
  int chunks, products;  // of the expansion's sum
  int backwards;

  // A plane is eight channels of every pixel, and one pixel more for stores that mean nothing.
  int plane_bytes, planes_offset, taps_offset;
  int vector_offset;  // of the block's means, and then its gates
  int input_offset, input_chunk_bytes, weights_offset;
  // Once the expansion is done, the projection's weights take the input's place, and these follow.
  int group_sums_offset, block_sums_offset;

  // A warpgroup projects 64 pixels to `job_products` times kFilters.
  Divisor row_blocks;
  int job_products, filter_groups, runs_per_warp;

  const float* expand_bias;
  CommonEpilogue expand;
  depthwise::Tiling filter;
  OutputStage out;
  excitation::Gate gate;  // whose `hidden` is 0 without one
  sm90::Prefetch prefetches[3];
  CUtensorMap input, expand_weights, project_weights;
};

struct Instance {
  DataType type;
  int size, stride, rows;
  Versions<Params> versions;  // a gate counts as rare
};

std::span<const Instance> instances();

}  // namespace onnxfuse::sm90_sample

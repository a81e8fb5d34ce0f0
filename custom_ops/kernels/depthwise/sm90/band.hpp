// Large depthwise filters of stride 1, as banded matrices on tensor cores.
//
// For two channels, one row of the filter is a banded matrix from a few spans of four neighbouring
// inputs to four outputs. That takes far fewer products than sm90_depthwise's block-diagonal form.
// A warp takes eight channels of 64 columns, which may come from two or four samples. It streams
// down the image, so that it reads each row once, and adds it to all the outputs that it feeds.
//
// A block is a few teams that share nothing. Each is a warpgroup with a slab of 32 channels, and a
// thread of the last warpgroup that loads its inputs and stores its results through TMA.
#pragma once

#include <cuda.h>

#include "core/data_type.hpp"
#include "kernels/device/sm90/shared_layout.hpp"
#include "kernels/epilogue/stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm90_band {

inline constexpr int kColumns = 64, kChannels = 32, kRowBytes = 2 * kChannels;
inline constexpr int kStepRows = 2, kStagingBytes = kColumns * kStepRows * kRowBytes;
inline constexpr int kStages = 3;  // more measured slower

// What registers allow.
constexpr int teams_of(int height) { return height > 5 ? 2 : 3; }

// A strip is the whole height of 64 columns, and a step is kStepRows of its output rows. The strips
// lie end to end, and each team of a slab takes an equal run of steps.
struct Params {
  CUtensorMap input_map, output_map;
  CommonEpilogue epilogue;
  const void *input, *weights;
  const float* bias;
  int constant_weights, batch, height, width, channels, input_pitch;
  int filter_width, pad_top, pad_left;
  int sample_shift;  // a strip has 1 << this many samples
  int box_width;     // of one sample's part of a stage
  Divisor slabs, strips_across, strip_steps;
  int steps, team_steps;
  uint32_t zero;                // which the compiler cannot know; see add_row()
  int stage_bytes, copy_bytes;  // a stage starts with the staging buffer of its results
};

// Of the Control of a team.
inline constexpr int kControlBytes = kChannels / 2 * 16 + 2 * kStages * kBytesPerBarrier;

struct Variant {
  DataType type;
  int height, spans;
  void (*function)(Params);

  int widest_filter() const { return 4 * spans - 3; }
};

struct Schedule {
  Params params;  // without buffers
  int blocks, shared_bytes;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90_band

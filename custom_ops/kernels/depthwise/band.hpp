// Large depthwise filters of stride 1, as banded matrices on tensor cores.
//
// For two channels, one row of the filter is a banded matrix from a few spans of four neighbouring
// inputs to four outputs. That takes far fewer products than tile.cuh's block-diagonal form.
// A warp takes eight channels of 64 columns, which may come from two or four samples. It streams
// down the image, so that it reads each row once, and adds it to all the outputs that it feeds.
//
// A team is four warps with a slab of 32 channels.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/data_type.hpp"
#include "kernels/epilogue/stage.hpp"
#include "ops/conv_buffers.hpp"
#include "ops/conv_features.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::band {

inline constexpr int kColumns = 64, kChannels = 32, kRowBytes = 2 * kChannels;
inline constexpr int kStepRows = 2, kStagingBytes = kColumns * kStepRows * kRowBytes;

// What registers allow on one multiprocessor.
constexpr int teams_of(int height) { return height > 5 ? 2 : 3; }

// What a kernel is compiled for.
struct Shape {
  DataType type;
  int height, spans;

  int widest_filter() const { return 4 * spans - 3; }
};

// A strip is the whole height of 64 columns, and a step is kStepRows of its output rows. The strips
// lie end to end, and each team of a slab takes an equal run of steps.
struct Strips {
  CommonEpilogue epilogue;
  const void *input, *weights;
  const float* bias;
  int constant_weights, batch, height, width, channels, input_pitch;
  int filter_width, pad_top, pad_left;
  int sample_shift;  // a strip has 1 << this many samples
  int box_width;     // of one sample's part of a stage
  Divisor slabs, strips_across, strip_steps;
  int steps, team_steps;
  uint32_t zero;  // which the compiler cannot know; see add_row()

  int box_bytes() const { return (box_width << sample_shift) * kStepRows * kRowBytes; }
};

// The name lacks its family.
std::string name_of(const Shape& shape);
Features features_of(const Shape& shape);

// The samples of a 1-D problem are the rows of one image.
ConvProblem as_images(ConvProblem problem);
// The strips, or nothing if the shape does not suit. `fits` says whether narrow ones may be used.
std::optional<Strips> divide(const Shape& shape, const ConvProblem& layer,
                             const std::function<bool(const Strips&)>& fits);
// Deals the steps evenly to teams that are all resident, and returns how many those are.
int share_out(Strips& p, int resident_teams);
// The input rows that one team adds, on average.
double rows_of_team(const Shape& shape, const Strips& p);
// Microseconds, with `teams` on the busiest multiprocessor.
double estimate_time(const Shape& shape, const Strips& p, bool portable, int teams,
                     const Block& block, const Pricing& pricing);
void bind(Strips& p, const ConvBuffers& buffers);

}  // namespace onnxfuse::band

// The parameters of the pipelined implicit-GEMM kernel. A unit is 16 bytes.
#pragma once

#include "core/data_type.hpp"
#include "kernels/epilogue/byte_stage.hpp"
#include "kernels/gemm/walk.hpp"
#include "kernels/memory/moments.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm80_gemm {

inline constexpr int kUnitBytes = 16;
inline constexpr int kMaskBits = 31;  // of a row's taps; the last bit is never set
inline constexpr int kSideRows = 8;   // of a stage, for the prologue's operands
inline constexpr int kZeroBytes = 128;

// How the input reaches the tensor cores.
enum class Feed {
  kGather,     // each tap has its own copy
  kHalo,       // one copy, with its margin, serves a row or a plane of taps
  kPointwise,  // the input is a plain matrix
  kPrologue,   // the same, transformed in registers
};

// It takes long to compile, so only the tiles that serve every problem have it.
ONNXFUSE_PORTABLE constexpr bool has_general_epilogue(Feed feed, int columns) {
  return feed == Feed::kGather && columns <= 64;
}

// Likewise for the tiles of large images, which alone store shuffled and gather a norm's
// statistics.
ONNXFUSE_PORTABLE constexpr bool serves_images(Feed feed, int rows, int thread_sums,
                                               int element_bytes) {
  return element_bytes == 2 && rows >= 128 &&
         (feed == Feed::kHalo || (feed == Feed::kGather && thread_sums >= 64));
}

// The 8-bit tiles that take a shortcut. A thread's runs must be whole units.
ONNXFUSE_PORTABLE constexpr bool keeps_shortcuts(Feed feed, int warp_columns, int element_bytes) {
  return element_bytes == 1 && feed == Feed::kGather && warp_columns >= 64;
}

// The threads on a multiprocessor, which set the registers of each. Turing needs more registers,
// for its copies.
constexpr int most_threads(Feed feed, int thread_sums, bool turing) {
  if (thread_sums > (turing ? 48 : 64)) return 256;
  return turing || thread_sums > 32 || (thread_sums == 32 && feed == Feed::kPrologue) ? 384 : 512;
}

// The units of a halo that each of Turing's threads has registers for.
constexpr int held_halo_units(int thread_sums) {
  return thread_sums > 96 ? 9 : thread_sums > 48 ? 8 : 10;
}

// When a residual of the output's shape is read.
enum class ResidualRead {
  kNever,
  kIntoSums,  // no activation precedes the addition, so the sums start from it
  kEarly,     // to shared memory of its own, before the products
  kLate,      // to the stages, after them
};

// One convolution's part of the sum.
struct Source {
  const void *input, *weights;
  AxisWalk axes[3];
  Divisor dilations[3];
  Divisor units;                    // of a group's channels
  int pitch, filter_units, length;  // in units: of a pixel, a filter, and a phase's sum
  int steps;                        // of each team
};

struct Params {
  OutputStage out;
  Source sources[2];  // the second is the shortcut
  Divisor tiles_per_group, groups;
  int group_filters, batch, transposed;
  int scatters;    // rows are not the output's own pixels, and some may have none
  int skips_taps;  // a phase's sum leaves out the taps past the window
  int rows;        // of a phase
  // The rows are one run, or where a tile must lie in one sample, a run for each.
  int run_rows;
  Divisor run_tiles;
  int tile_origin, tile_step;  // the first row of tiles, and the way to the next

  int steps, stages;
  int input_slot_bytes, input_ring_bytes, weight_ring_bytes, team_bytes;
  ResidualRead residual_read;
  Divisor residual_repeats;  // the neighbouring pixels that share a residual which is read into the
                             // sums
  int residuals_offset, zeros_offset;

  // With a halo: the rows and taps of a copy, and the copies of a team, of a chunk of channels and
  // of a plane of taps.
  int copy_rows, copy_taps, team_copies;
  Divisor chunk_copies, plane_copies;
  int taps;
  uint32_t row_starts, plane_starts;  // masks of the first tap in each

  const float *input_scale, *input_shift;
  int input_run_pitch;  // of those two
  const void* input_gate;
  Clamp input_clamp;
  Divisor area;

  PartialSums* partials;  // null, or by [sample, filter, part]; a part is a tile of a phase
  int parts;

  ByteStage bytes, side_bytes;
};

// What a compiled kernel fixes.
struct Instance {
  DataType type;
  Feed feed;
  int rows, columns, row_bytes;  // of a stage
  int warp_rows, warp_columns;
  void (*function)(Params);

  int threads() const { return rows / warp_rows * (columns / warp_columns) * 32; }
  int thread_sums() const { return warp_rows * warp_columns / 32; }
  bool serves_images() const {
    return sm80_gemm::serves_images(feed, rows, thread_sums(), size_of(type));
  }
};

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance);

void add_f16(KernelTable&), add_bf16(KernelTable&), add_tf32(KernelTable&);
void add_pointwise_f16(KernelTable&), add_int8(KernelTable&);

}  // namespace onnxfuse::sm80_gemm

// The parameters of the Hopper kernel whose tiles are patches of one sample.
#pragma once

#include "kernels/gemm/sm90/params.hpp"
#include "kernels/memory/moments.hpp"
#include "ops/conv.hpp"

namespace onnxfuse::sm90::patch {

inline constexpr int kMaxTaps = 128, kMaxPhases = 64;
inline constexpr int kMaxBlocks = 8;  // of 64 rows, in a tile
inline constexpr int kStackTaps = 3;  // see Mainloop::multiply_stacks

// What is done to a box of the input once it has landed. See patch_feeds.cuh.
struct Transform {
  int warps;  // none if there is nothing to do
  int changes_values, mends_border;
  const float *scale, *shift;
  int sample_pitch;  // of those two: 0 if every sample has the same
  Activation activation;
  const float *slope, *frequency;
  Clamp clamp;
  PadMode pad_mode;
  int inputs[3];
  Divisor box[3];
  int box_rows;
};

// The arrays of three are width first. A position is an output pixel of one phase.
struct Params : Rings {
  CUtensorMap input, weights, side_input, side_weights;
  OutputStage out;

  // An item is one phase of one patch. A block takes every `walkers`th item, with the same filters.
  int items, walkers, backwards;
  int overlaps;  // alternating consumers multiply at once, each in the gaps of the other
  Divisor filter_tiles, phases, patches[3];
  int patch[3];          // its size in positions
  int lower[3];          // from a patch's first position to the first input that it reads
  int boxes, box_width;  // a long row takes several copies
  int channels, chunks, last_products;
  int side_chunks;  // the first of the chunks are a shortcut's, whose one tap follows the others
  int constant_weights;
  Prefetch prefetch;

  uint32_t input_descriptor;
  int in_line;              // a block's 64 rows are one line of pixels, rather than 8 by 8
  int run_step, run_pitch;  // from one run of eight rows to the next: in height, and in box rows
  int stack_step;           // from one tap of a stack to the next, in the weights
  struct Block {
    int origin[3];  // in the patch
    int offset;     // in the box, in units of 16 bytes
  } blocks[kMaxBlocks];
  Divisor strides[3];  // of the output, from one position to the next
  int outputs[3];
  Divisor input_ring, weight_ring;  // their lengths

  Transform transform;

  int slot_bytes;         // of each consumer warp, for its residual or its moments
  PartialSums* partials;  // or null
  int64_t parts;
  Divisor items_per_sample, consumers;  // the latter counts those of all walkers

  // The taps, sorted by phase.
  // The way in the box from the tap before, or for a phase's first from the corner.
  int tap_steps[kMaxTaps + 3];
  uint8_t tap_numbers[kMaxTaps];  // in the weights
  uint8_t first_taps[kMaxPhases + 1];

  Repertoire needs() const {
    return out.needs() | (transform.warps || partials || out.shuffle.applies ? knows::kRare : 0);
  }
};

// A multiprocessor's registers hold this many of an instance's threads.
constexpr int most_threads(int sums, bool stacks) { return sums <= 32 && !stacks ? 640 : 512; }

// The consumers take registers from the other warps, which then have none for Snake's vectors.
constexpr bool trades_registers(int sums, bool stacks) { return sums > (stacks ? 32 : 64); }

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance, bool stacks,
                  Versions<Params> versions);

}  // namespace onnxfuse::sm90::patch

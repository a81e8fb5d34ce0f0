// How the patch kernel divides one problem: phases, patches, shared memory and blocks.
#pragma once

#include "kernels/gemm/sm90/patch_params.hpp"
#include "kernels/gemm/sm90/schedule.hpp"

namespace onnxfuse::sm90::patch {

struct Variant : sm90::Variant {
  Versions<Params> kernel;
  bool transforms;  // applies a prologue, or padding other than zeros
  bool stacks;      // reads rows once for three taps

  bool trades() const { return trades_registers(sums(), stacks); }
  int taps_per_step() const { return stacks ? kStackTaps : 1; }
  std::string name() const {
    return sm90::Variant::name() + "_patch" + (stacks ? "_stacked" : "") +
           (transforms ? "_prologue" : "");
  }
};

// One axis as the kernel walks it. Position j of phase q is the output j * phases + q.
struct Walk {
  Axis axis;
  bool transposed;
  int phases, positions;
  int lower, reach;  // the taps of position j read the inputs from j + lower to j + lower + reach

  Walk() = default;
  Walk(const Axis& axis, bool transposed);

  int phase_of(int tap) const;
  int offset_of(int tap) const;  // of the input that it reads, from the position
  int widest_pad() const;
};

// A copy is one chunk of a patch's box, and a step one tap or stack of it. With phases that differ,
// `steps` and `steps_per_copy` are the most that any has.
struct Schedule : sm90::Schedule {
  Walk walks[3];  // width first, as are the other arrays
  bool in_line;
  int stack_axis;       // or 0
  int block_shifts[3];  // a patch is this power of two of blocks long
  int patch[3], patches[3], box[3];
  int boxes;  // along the width, of equal size
  int phase_count, items_per_sample, walkers;
  bool overlaps;  // see Params
  int transform_warps, threads;
  int64_t parts;  // of each channel's statistics
  size_t workspace_bytes;
};

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90::patch

// How the Hopper implicit-GEMM kernel divides one problem: tiles, shared memory and blocks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "kernels/device/sm90/shared_layout.hpp"
#include "kernels/device/sm90/tensor_map.hpp"
#include "kernels/gemm/fusions.hpp"
#include "kernels/gemm/sm90/params.hpp"
#include "ops/block.hpp"

namespace onnxfuse::sm90 {

inline constexpr int kMaxInputStages = 12, kMaxWeightStages = 36;
inline constexpr int kBarrierBytes =
    (2 * (kMaxInputStages + kMaxWeightStages) + 4) * kBytesPerBarrier;

enum class Consumers {
  kSolo,      // one warpgroup; other blocks on the SM hide its epilogue
  kPingPong,  // two take alternate tiles, so one's epilogue hides behind the other's products
  kPaired,    // two share each weight tile, for a tile twice as tall
};

// An instance with the choices that are made at launch.
struct Variant : Instance {
  Consumers consumers;
  int blocks_per_sm;
  bool halo;  // one copy of the input, with its margin, serves a row or a plane of taps
  int split;  // the blocks of a cluster that share one tile's sum

  int warpgroups() const { return consumers == Consumers::kSolo ? 1 : 2; }
  int tile_rows() const { return consumers == Consumers::kPaired ? 2 * rows : rows; }
  std::string name() const;
};

std::vector<Variant> variants_of(const Instance& instance);

// A "copy" is one stage of the input ring, and a "step" one stage of the weight ring.
struct Schedule {
  // The walk takes the batch as its depth axis and the group as its sample. See isolates_groups().
  bool isolated_groups;
  int rank;            // spatial axes of the im2col walk; 0 when the input is a plain matrix
  WalkedAxis walk[3];  // width first
  int walked[3];       // positions on each axis: the output's size, plus the margin with a halo
  int halo_axes;       // how many of them, from the width on, have a halo
  int phases;          // parts of a copy, each of `copy_rows`
  int row_bytes;       // channels per copy, in bytes
  int chunks;          // copies that cover a group's channels
  int copy_rows, gate_rows;
  int copies, steps, steps_per_copy;  // per tile
  int shortcut_copies;                // the last of the copies, of one step each
  WalkedAxis shortcut_walk[2];
  int tiles_per_group, tiles_n, tiles, blocks;
  int input_stages, input_stage_bytes, weight_stages, weight_stage_bytes;
  bool resident_weights;  // every tile of a block uses the same weights, which are loaded once
  int resident_products;  // of a step in Mainloop::multiply_resident(), or 0 where that is not used
  int residual_bytes, exchange_bytes, affine_bytes, shared_bytes;
};

// The shared memory that one block may take.
inline int shared_budget(const Variant& variant, const Device& device) {
  return (device.shared_bytes_per_block + 1024) / variant.blocks_per_sm / 1024 * 1024 - 1024;
}

// The narrowest swizzled row that holds a pixel's channels, or else the widest.
inline int row_bytes_for(int64_t channel_bytes) {
  return channel_bytes > 64 ? 128 : channel_bytes > 32 ? 64 : 32;
}

// Walks a 1x1 convolution's input over the same positions as the plan's, with its own strides.
// Returns whether TMA can.
bool walk_beside(const ConvProblem& layer, const Schedule& plan, WalkedAxis (&walk)[2]);

// The tiles, the copies and the sizes of the stages.
std::optional<Schedule> plan_tiles(const Variant& variant, const Block& block);

// The same with the rings and the blocks.
std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90

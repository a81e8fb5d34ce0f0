// The banded depthwise kernel (../band.hpp) on Hopper.
//
// A block is a few teams that share nothing. Each is a warpgroup with a slab of 32 channels, and a
// thread of the last warpgroup that loads its inputs and stores its results through TMA.
#pragma once

#include <cuda.h>

#include "kernels/depthwise/band.hpp"
#include "kernels/device/sm90/shared_layout.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm90_band {

using namespace band;

inline constexpr int kStages = 3;  // more measured slower

struct Maps {
  CUtensorMap input_map, output_map;
};

struct Params : Maps, Strips {
  int stage_bytes, copy_bytes;  // a stage starts with the staging buffer of its results
};

// Of the Control of a team.
inline constexpr int kControlBytes = kChannels / 2 * 16 + 2 * kStages * kBytesPerBarrier;

struct Variant : Shape {
  void (*function)(Params);
};

struct Schedule {
  Params params;  // without buffers
  int blocks, shared_bytes;
};

void add_variant(KernelTable& table, const Variant& variant);

}  // namespace onnxfuse::sm90_band

// A 1x1 convolution whose operands go from global memory straight to the products' registers.
//
// It suits layers that are too small or too thin to fill a pipeline. A warp keeps its weights for
// a group of filters and a few units of the sum, and takes tiles of 16 pixels. The warps of a team
// have the parts of the same tiles' sums, and add them up in shared memory.
#pragma once

#include "kernels/epilogue/stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::slim {

inline constexpr int kTilePixels = 16, kGroup = 32, kUnit = 32;  // filters, and channels
inline constexpr int kPartBytes = kTilePixels * kGroup * sizeof(float);

// What registers allow.
constexpr int warps_per_sm(int units) { return units == 1 ? 24 : 16; }

struct Params {
  const void *input, *weights, *gate;
  const float *scale, *shift;
  Clamp clamp;  // of the input
  int channels, pitch;
  int area;  // the pixels that share a gate, which no tile crosses
  Divisor area_tiles;
  Divisor groups, team;  // the latter is its warps
  int teams;             // of a block
  int tiles, tile_step, backwards, constant_weights;
  OutputStage out;
};

struct Instance {
  DataType type;
  int units;    // of a warp
  bool affine;  // it applies the input's scale, shift and clamp, and no gate
  void (*function)(Params);
};

struct Schedule {
  Params params;  // without buffers
  int blocks;
};

void add_instance(KernelTable& table, const Instance& instance);

// Microseconds.
double estimate(const Instance& instance, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::slim

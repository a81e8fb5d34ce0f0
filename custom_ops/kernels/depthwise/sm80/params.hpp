// The parameters of the portable family's tensor-core depthwise kernels.
#pragma once

#include "kernels/depthwise/tiling.hpp"
#include "kernels/epilogue/byte_stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::sm80_depthwise {

using namespace depthwise;

// A team is four warps, which expand their input to 32 channels.
inline constexpr int kTeamChannels = 32, kTeamThreads = 128, kMostTeams = 4;
// The pixels that a team expands in one product.
inline constexpr int kPassPixels = 64;

// The skew puts two pixels of a team's four planes in different banks.
constexpr int plane_bytes(int pixels) { return round_up(pixels, kPassPixels) * 16 + 32; }

// The tensor that a block's tiles come from.
struct Source {
  const void* data;
  int channels, pitch;
  int64_t row_step;  // bytes from one row of a tile to the next
  Divisor chunks;    // of 16 bytes, in a pixel in shared memory
};

// The 1x1 convolution. Its input and its weights have rows of `pitch` bytes in shared memory.
struct Expand {
  const void* weights;
  const float* bias;
  CommonEpilogue epilogue;
  int pitch, products;
  int weights_offset, planes_offset, bias_offset;
};

struct Params : Tiling {
  Source source;
  Borders borders;
  Expand expand;
  int64_t output_row_step;
  int line_bytes, stage_bytes;  // a line is one row of both strips' inputs
  int swizzle_shift, swizzle_mask;
  ByteStage bytes;
};

struct Instance : Shape {
  void (*function)(Params);
};

// Only short tiles have the general epilogue, which would make tall ones spill their registers.
// It is mostly for residuals, so stride 2 saves the time to compile it.
constexpr bool is_general(int rows, int stride) { return rows <= 2 && stride == 1; }

// On Turing, which has one stage. The others leave no registers for it.
constexpr bool holds_next_tile(Form form, int size) {
  return size == 3 && form != Form::kExpanded && form != Form::kBytes;
}

// What registers allow.
constexpr int threads_per_sm(Form form, int size, bool turing) {
  return holds_next_tile(form, size) && !turing ? 768 : 512;
}

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance);

void add_f16(KernelTable& table), add_bf16(KernelTable& table), add_int8(KernelTable& table);

}  // namespace onnxfuse::sm80_depthwise

// How the tensor-core depthwise kernels divide one problem: tiles, shared memory and blocks.
#pragma once

#include <optional>

#include "kernels/depthwise/schedule.hpp"
#include "kernels/depthwise/sm90/excite.hpp"
#include "kernels/depthwise/sm90/params.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90_excite {

// For a block that ends in a gate, with `tiles` sums to a sample. Nothing if the weights do not fit
// in a cluster's shared memory. With `reads_pixels`, the sums are the convolution's own results.
std::optional<Params> schedule(const Block& block, int tiles, const Device& device,
                               bool reads_pixels = false);
// The workspace holds the sums.
void run(Params params, const Block& block, const Queue& queue);

// The variant and the schedule of gated.cpp.
struct AfterAny {};
struct Gated {
  Params gate;
  size_t workspace_bytes;
};

// Microseconds.
double estimate(const AfterAny& variant, const Gated& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90_excite

namespace onnxfuse::sm90_depthwise {

struct Variant : Instance {
  int channels;  // the most in one block's slab
};

struct Schedule {
  Params params;  // without buffers
  int channels;   // of a slab
  int blocks, blocks_per_sm, shared_bytes;
  std::optional<sm90_excite::Params> gate;
  size_t workspace_bytes;
};

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90_depthwise

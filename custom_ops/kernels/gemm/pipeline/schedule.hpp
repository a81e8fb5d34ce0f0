// What the pipelined implicit-GEMM kernel decides at launch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "kernels/gemm/fusions.hpp"
#include "kernels/gemm/pipeline/params.hpp"

namespace onnxfuse::sm80_gemm {

struct Variant : Instance {
  int teams;  // that share a tile's sum

  std::string name() const;
};

struct Schedule {
  Params params;  // without buffers or a direction
  int blocks, row_tiles, shared_bytes;
  int resident;       // blocks on a multiprocessor
  double step_share;  // of the steps, that a block takes on average
  size_t workspace_bytes;
};

std::vector<Variant> variants_of(const Instance& instance);

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device);

// The same for a kernel that does more, and so has fewer blocks resident and less shared memory.
struct Room {
  int most_blocks, other_bytes;
};
std::optional<Schedule> schedule_within(const Variant& variant, const Block& block,
                                        const Device& device, Room room);

void connect(Source& source, const ConvBuffers& buffers);

// Sets the order of the rows of tiles, and returns whether it is backwards.
bool choose_direction(int row_tiles, Params& p);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm80_gemm

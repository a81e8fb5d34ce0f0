// How the kernel for whole samples divides one mobile block.
#pragma once

#include "kernels/sample/sm90/params.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm90_sample {

struct Variant : Instance {
  int split;  // the blocks of a cluster
};

struct Schedule {
  Params params;
  int block_groups;  // the most in one block
  int shared_bytes;
};

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90_sample

// The parameters that Hopper's implicit-GEMM kernels have in common.
#pragma once

#include "kernels/gemm/sm90/schedule.hpp"

namespace onnxfuse::sm90 {

Rings rings_of(const Variant& variant, const Schedule& plan);

// Copies a chunk of one tap of a tile's filters.
CUtensorMap weight_map(const Variant& variant, const Schedule& plan, const Step& step);

Prefetch prefetch_of(const Schedule& plan, const Step& step);

}  // namespace onnxfuse::sm90

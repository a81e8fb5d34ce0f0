// The parameters that Hopper's implicit-GEMM kernels have in common.
#pragma once

#include "kernels/gemm/sm90/schedule.hpp"

namespace onnxfuse::sm90 {

Params make_params(const Variant& variant, const Schedule& plan, const Block& block,
                   bool backwards);

void set_prologue(const Step& step, Params& p);

Rings rings_of(const Variant& variant, const Schedule& plan);

// Copies a chunk of one tap of a tile's filters.
CUtensorMap weight_map(const Variant& variant, const Schedule& plan, const Step& step);
// The same for a range of channels, in weights whose taps are `pitch` elements apart.
CUtensorMap weight_map(const ConvProblem& layer, const void* weights, int64_t pitch, int columns,
                       int box_channels);

// The weights, in shares for the first `blocks`, or for all of a plan's if they are not resident.
Prefetch prefetch_of(const Step& step, int blocks);
Prefetch prefetch_of(const Schedule& plan, const Step& step);

}  // namespace onnxfuse::sm90

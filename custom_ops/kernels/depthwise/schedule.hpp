// What every family's tensor-core depthwise kernels decide alike on the host.
#pragma once

#include <optional>
#include <string>

#include "kernels/depthwise/tiling.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::depthwise {

// For Form::kExpanded.
inline const Step& expansion_of(const Block& block) { return block.steps.front(); }
inline bool has_gate(const Block& block) { return block.main_index() < block.size() - 1; }

// `channels` is the most in one block's slab. The name lacks its family.
std::string name_of(const Shape& shape, int channels);
// Adds the steps of a squeeze-excite gate.
Pattern with_gate(Pattern pattern, Features operands);
// `epilogue` is what the kernel applies to a layer on its own; in a block it is a common one.
std::vector<Pattern> patterns_of(const Shape& shape, Features epilogue);

// The slabs and tiles, or nothing if the shape does not suit the block.
std::optional<Tiling> divide(const Shape& shape, int channels, const Block& block);
Borders borders_of(const ConvProblem& problem);

// Deals the tiles evenly to blocks that are all resident, and returns how many those are.
int share_out(Tiling& p, int resident_blocks);
// Where slabs share cache lines, their blocks must visit a pixel at about the same time, or the
// lines come from memory twice. Long-lived blocks drift apart, so there the blocks are short-lived.
void keep_slabs_together(const Shape& shape, const ConvProblem& problem, Tiling& p, int& blocks);

// Adds the main step's buffers, and the direction. A gate's sums start the workspace.
void bind(Tiling& p, const Block& block, const Queue& queue);

}  // namespace onnxfuse::depthwise

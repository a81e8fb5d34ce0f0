// A chain is a block made of blocks, its links. Each link reads the result of the one before it.
//
// The last link has the main step. The steps of link i before it, counted from 1, have their names
// behind "convi", as in "conv1" and "conv1_shortcut".
#pragma once

#include <algorithm>
#include <vector>

#include "ops/block.hpp"

namespace onnxfuse {

inline constexpr size_t kMostLinks = 8;

// Two links may share a wider tensor, of which one writes a range and the next reads another. The
// two ranges overlap, and the reader finds any other channels in memory. Its X is not given: it
// follows from the writer's Y. So a range needs its Y even where it is not `stored`. A gate that a
// link makes is the next one's input gate, and does not leave the chain.
struct Link {
  Block block;         // only the last link has steps after its main one, other than a gate's
  bool stored = true;  // its result is also read outside the chain
  int64_t offset = 0;  // the channel of its input at which the result before it starts
};

// Throws InvalidArgument unless each link's input is the result before it.
Block chain_of(std::vector<Link> links);

// The inverse, with any X that follows from a Y. Any other block is one link.
std::vector<Link> links_of(const Block& block);

inline bool is_chain(const Block& block) { return block.steps.front().name.starts_with("conv"); }

// The channels of a link's input that the link before it makes.
struct Overlap {
  int64_t begin, end;

  Overlap(const ConvProblem& maker, const ConvProblem& reader, int64_t offset)
      : begin(std::max<int64_t>(offset, 0)),
        end(std::min(offset + maker.filters, reader.channels)) {}
  int64_t size() const { return end - begin; }
};

}  // namespace onnxfuse

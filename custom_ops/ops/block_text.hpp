// A block as one line of space-separated fields: the key of a tuning record.
//
// The steps that the ops' attributes stand for are fields of the main step. A chain's links
// have " then " between them.
#pragma once

#include <string>
#include <string_view>

#include "ops/block.hpp"

namespace onnxfuse {

std::string to_text(const Block& block);

// The inverse of to_text. Throws InvalidArgument.
Block block_from_text(std::string_view text);

}  // namespace onnxfuse

#pragma once

#include <cstdint>

namespace onnxfuse::elementwise {

// The memory-bound kernels count elements in 32 bits. Throws InvalidArgument.
void require_countable(int64_t elements);

}  // namespace onnxfuse::elementwise

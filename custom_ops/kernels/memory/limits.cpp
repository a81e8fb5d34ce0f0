#include "kernels/memory/limits.hpp"
#include "core/error.hpp"

namespace onnxfuse::elementwise {

void require_countable(int64_t elements) {
  require(elements <= INT32_MAX, "a tensor has ", elements,
          " elements, but this op's GPU kernel takes fewer than 2^31; use a smaller batch");
}

}  // namespace onnxfuse::elementwise

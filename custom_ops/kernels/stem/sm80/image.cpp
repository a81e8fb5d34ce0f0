#include "plan/kernel.hpp"

namespace onnxfuse::sm80_image {

void add_kernels(KernelTable&) {}

}  // namespace onnxfuse::sm80_image

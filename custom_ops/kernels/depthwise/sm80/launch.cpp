#include "plan/kernel.hpp"

namespace onnxfuse::sm80_depthwise {

void add_kernels(KernelTable&) {}

}  // namespace onnxfuse::sm80_depthwise

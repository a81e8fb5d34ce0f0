#include "plan/kernel.hpp"

namespace onnxfuse::sm80_gemm {

void add_kernels(KernelTable&) {}

}  // namespace onnxfuse::sm80_gemm

#include "kernels/gemm/pipeline/conv.cuh"

namespace onnxfuse::sm80_gemm {

void add_pointwise_f16(KernelTable& table) { add_pointwise_tiles<__half>(table); }

}  // namespace onnxfuse::sm80_gemm

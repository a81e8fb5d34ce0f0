#include "kernels/gemm/pipeline/conv.cuh"

namespace onnxfuse::sm80_gemm {

void add_pointwise_bf16(KernelTable& table) { add_pointwise_tiles<__nv_bfloat16>(table); }

}  // namespace onnxfuse::sm80_gemm

#include "kernels/gemm/pipeline/conv.cuh"

namespace onnxfuse::sm80_gemm {

void add_bf16(KernelTable& table) {
  add_window_tiles<__nv_bfloat16>(table), add_pointwise_tiles<__nv_bfloat16>(table);
}

}  // namespace onnxfuse::sm80_gemm

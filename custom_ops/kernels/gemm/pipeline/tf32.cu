#include "kernels/gemm/pipeline/conv.cuh"

namespace onnxfuse::sm80_gemm {

void add_tf32(KernelTable& table) {
  add_window_tiles<float>(table), add_pointwise_tiles<float>(table);
}

}  // namespace onnxfuse::sm80_gemm

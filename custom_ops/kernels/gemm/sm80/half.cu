#include "kernels/gemm/sm80/conv.cuh"

namespace onnxfuse::sm80 {

void add_half(KernelTable& table) {
  add_tiles<__half>(table);
  add_tiles<__nv_bfloat16>(table);
}

}  // namespace onnxfuse::sm80

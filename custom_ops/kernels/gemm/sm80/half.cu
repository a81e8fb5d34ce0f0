#include "kernels/gemm/sm80/launch.cuh"

namespace onnxfuse {

void add_sm80_half(KernelTable& table) {
  sm80::add_tiles<__half>(table);
  sm80::add_tiles<__nv_bfloat16>(table);
}

}  // namespace onnxfuse

#include "kernels/gemm/sm90/conv.cuh"

namespace onnxfuse {

void add_sm90_bf16(KernelTable& table) { sm90::add_tiles<__nv_bfloat16>(table); }

}  // namespace onnxfuse

#include "kernels/gemm/sm90/conv.cuh"

namespace onnxfuse::sm90 {

void add_int8(KernelTable& table) { add_tiles<int8_t>(table); }

}  // namespace onnxfuse::sm90

#include "kernels/gemm/sm90/conv.cuh"

namespace onnxfuse::sm90 {

void add_tf32(KernelTable& table) { add_tiles<float>(table); }

}  // namespace onnxfuse::sm90

#include "kernels/gemm/sm90/conv.cuh"

namespace onnxfuse {

void add_sm90_tf32(KernelTable& table) { sm90::add_tiles<float>(table); }

}  // namespace onnxfuse

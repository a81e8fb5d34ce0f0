#include "kernels/gemm/sm90/conv.cuh"

namespace onnxfuse {

void add_sm90_f16(KernelTable& table) { sm90::add_tiles<__half>(table); }

}  // namespace onnxfuse

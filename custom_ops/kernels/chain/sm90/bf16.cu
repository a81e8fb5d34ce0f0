#include "kernels/chain/sm90/conv.cuh"

namespace onnxfuse::sm90_chain {

void add_bf16(KernelTable& table) { add_tiles<__nv_bfloat16>(table); }

}  // namespace onnxfuse::sm90_chain

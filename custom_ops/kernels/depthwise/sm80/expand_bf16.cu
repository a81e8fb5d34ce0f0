#include "kernels/depthwise/sm80/expand.cuh"

namespace onnxfuse::sm80_depthwise {

void add_expand_bf16(KernelTable& table) { add_expansions<__nv_bfloat16>(table); }

}  // namespace onnxfuse::sm80_depthwise

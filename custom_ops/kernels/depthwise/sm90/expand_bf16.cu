#include "kernels/depthwise/sm90/expand.cuh"

namespace onnxfuse {

void add_sm90_expand_bf16(KernelTable& table) {
  sm90_depthwise::add_expansions<__nv_bfloat16>(table);
}

}  // namespace onnxfuse

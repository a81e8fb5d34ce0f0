#include "kernels/depthwise/sm80/conv.cuh"
#include "kernels/depthwise/sm80/expand.cuh"

namespace onnxfuse::sm80_depthwise {

void add_bf16(KernelTable& table) {
  add_filters<__nv_bfloat16>(table), add_expansions<__nv_bfloat16>(table);
}

}  // namespace onnxfuse::sm80_depthwise

#include "kernels/depthwise/sm80/conv.cuh"

namespace onnxfuse::sm80_depthwise {

void add_bf16(KernelTable& table) { add_filters<__nv_bfloat16>(table); }

}  // namespace onnxfuse::sm80_depthwise

#include "kernels/depthwise/sm90/conv.cuh"

namespace onnxfuse::sm90_depthwise {

void add_bf16(KernelTable& table) { add_filters<__nv_bfloat16>(table); }

}  // namespace onnxfuse::sm90_depthwise

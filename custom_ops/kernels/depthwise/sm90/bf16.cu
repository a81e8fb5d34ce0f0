#include "kernels/depthwise/sm90/conv.cuh"

namespace onnxfuse {

void add_sm90_depthwise_bf16(KernelTable& table) {
  sm90_depthwise::add_filters<__nv_bfloat16>(table);
}

}  // namespace onnxfuse

#include "kernels/depthwise/sm90/conv.cuh"

namespace onnxfuse {

void add_sm90_depthwise_f16(KernelTable& table) { sm90_depthwise::add_filters<__half>(table); }

}  // namespace onnxfuse

#include "kernels/depthwise/sm90/conv.cuh"

namespace onnxfuse::sm90_depthwise {

void add_f16(KernelTable& table) { add_filters<__half>(table); }

}  // namespace onnxfuse::sm90_depthwise

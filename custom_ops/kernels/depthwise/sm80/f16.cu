#include "kernels/depthwise/sm80/conv.cuh"
#include "kernels/depthwise/sm80/expand.cuh"

namespace onnxfuse::sm80_depthwise {

void add_f16(KernelTable& table) { add_filters<__half>(table), add_expansions<__half>(table); }

}  // namespace onnxfuse::sm80_depthwise

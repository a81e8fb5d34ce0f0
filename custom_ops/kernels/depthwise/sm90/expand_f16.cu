#include "kernels/depthwise/sm90/expand.cuh"

namespace onnxfuse::sm90_depthwise {

void add_expand_f16(KernelTable& table) { add_expansions<__half>(table); }

}  // namespace onnxfuse::sm90_depthwise

#include "kernels/depthwise/sm80/expand.cuh"

namespace onnxfuse::sm80_depthwise {

void add_expand_f16(KernelTable& table) { add_expansions<__half>(table); }

}  // namespace onnxfuse::sm80_depthwise

#include "kernels/depthwise/sm90/expand.cuh"

namespace onnxfuse {

void add_sm90_expand_f16(KernelTable& table) { sm90_depthwise::add_expansions<__half>(table); }

}  // namespace onnxfuse

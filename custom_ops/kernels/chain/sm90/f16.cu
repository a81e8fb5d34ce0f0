#include "kernels/chain/sm90/conv.cuh"

namespace onnxfuse::sm90_chain {

void add_f16(KernelTable& table) { add_tiles<__half>(table); }

}  // namespace onnxfuse::sm90_chain

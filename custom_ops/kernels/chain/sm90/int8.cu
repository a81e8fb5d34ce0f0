#include "kernels/chain/sm90/conv.cuh"

namespace onnxfuse::sm90_chain {

void add_int8(KernelTable& table) { add_tiles<int8_t>(table); }

}  // namespace onnxfuse::sm90_chain

#include "kernels/gemm/sm80/launch.cuh"

namespace onnxfuse {

void add_sm80_float(KernelTable& table) {
  sm80::add_tiles<float>(table);
  sm80::add_tiles<float, true>(table);
}

}  // namespace onnxfuse

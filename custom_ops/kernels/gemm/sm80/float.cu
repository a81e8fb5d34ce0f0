#include "kernels/gemm/sm80/conv.cuh"

namespace onnxfuse::sm80 {

void add_float(KernelTable& table) {
  add_tiles<float>(table);
  add_tiles<float, true>(table);
}

}  // namespace onnxfuse::sm80

#include "kernels/gemm/pipeline/conv.cuh"

namespace onnxfuse::sm80_gemm {

void add_int8(KernelTable& table) {
  using enum Feed;
  add_window_tiles<int8_t>(table);
  add_tile<int8_t, kGather, 128, 32, 64, 32, 32>(table);
  add_tile<int8_t, kHalo, 192, 32, 64, 48, 32>(table);
  add_tile<int8_t, kPointwise, 64, 64, 128, 32, 32>(table);
  add_tile<int8_t, kPointwise, 128, 64, 64, 32, 64>(table);
  add_tile<int8_t, kPointwise, 96, 128, 64, 48, 64>(table);
  add_tile<int8_t, kPointwise, 16, 32, 128, 16, 32>(table);
}

}  // namespace onnxfuse::sm80_gemm

#include "kernels/gemm/sm90/patch.cuh"

namespace onnxfuse::sm90::patch {

void add_kernels(KernelTable& table) {
  add_tile<__half, 64, 64>(table);
  add_tile<__half, 128, 32>(table);
  add_tile<__half, 128, 32, true>(table);
  add_tile<__half, 128, 64>(table);
  add_tile<__half, 128, 128>(table);
  add_tile<__half, 256, 32>(table);
  add_tile<__half, 256, 32, true>(table);
  add_tile<__nv_bfloat16, 128, 64>(table);
  add_tile<__nv_bfloat16, 128, 128>(table);
}

}  // namespace onnxfuse::sm90::patch

#include "kernels/stem/sm80/products.cuh"
#include "kernels/stem/stem.cuh"

namespace onnxfuse::sm80_stem {
namespace {

using namespace stem;

template <class T> void add_tiles(KernelTable& table) {
  if constexpr (std::is_same_v<T, __half>) add_kernel<T, 1, 32, WarpProducts<T, 32>>(table);
  add_kernel<T, 2, 32, WarpProducts<T, 32>>(table);
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_tiles<__half>(table);
  add_tiles<__nv_bfloat16>(table);
  add_tiles<float>(table);
}

}  // namespace onnxfuse::sm80_stem

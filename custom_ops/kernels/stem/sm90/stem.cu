#include "kernels/stem/sm90/products.cuh"
#include "kernels/stem/stem.cuh"

namespace onnxfuse::sm90_stem {
namespace {

using namespace stem;

template <class T> void add_tiles(KernelTable& table) {
  constexpr int kBlocks = sizeof(T) == 4 ? 4 : 3;  // with 64 sums to a thread
  add_kernel<T, 2, 64, WarpgroupProducts<T, 64>, kBlocks>(table);
  add_kernel<T, 2, 32, WarpgroupProducts<T, 32>>(table);
  if constexpr (std::is_same_v<T, __half>) {
    add_kernel<T, 1, 32, WarpgroupProducts<T, 32>>(table);
    add_kernel<T, 4, 32, WarpgroupProducts<T, 32>, kBlocks>(table);
  }
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_tiles<__half>(table);
  add_tiles<__nv_bfloat16>(table);
  add_tiles<float>(table);
}

}  // namespace onnxfuse::sm90_stem

#include "kernels/stem/image.cuh"
#include "kernels/stem/sm80/products.cuh"

namespace onnxfuse::sm80_stem {
void add_kernels(KernelTable& table);
}

namespace onnxfuse::sm80_image {
namespace {

// Registers decide how many products' weights are held, and how many blocks are resident.
template <class T, int kHeight, int kStride, int kColumns, bool kPools, int kHeld, int... kBlocks>
void add_filter(KernelTable& table) {
  image::add_kernel<T, kHeight, kStride, kHeight == 3 ? 3 : 6, kColumns, kPools,
                    stem::WarpProducts<T, kColumns, kHeld>, kBlocks...>(table);
}

template <class T> void add_filters(KernelTable& table) {
  add_filter<T, 3, 1, 32, false, 0, 6, 2>(table);
  add_filter<T, 3, 1, 64, false, 0, 4, 2>(table);
  add_filter<T, 3, 2, 32, false, 0, 6, 2>(table);
  add_filter<T, 3, 2, 64, false, 0, 4, 2>(table);
  if constexpr (sizeof(T) == 4) {
    add_filter<T, 6, 2, 32, false, 0, 2, 1>(table);
    add_filter<T, 7, 1, 32, false, 0, 2, 1>(table);
    add_filter<T, 7, 2, 32, false, 0, 2, 1>(table);
    add_filter<T, 7, 2, 64, false, 0, 2, 1>(table);
    add_filter<T, 7, 2, 64, true, 0, 2, 1>(table);
  } else {
    add_filter<T, 6, 2, 32, false, 0, 3, 2>(table);
    add_filter<T, 7, 1, 32, false, 0, 3, 2>(table);
    add_filter<T, 7, 2, 32, false, 0, 3, 2>(table);
    add_filter<T, 7, 2, 64, false, 0, 3, 2>(table);
    add_filter<T, 7, 2, 64, true, 0, 3>(table);
    add_filter<T, 7, 2, 64, true, 5, 2, 1>(table);
    add_filter<T, 7, 2, 32, true, 11, 2, 1>(table);
  }
  if constexpr (std::is_same_v<T, __half>) {
    add_filter<T, 3, 1, 32, false, 3, 5>(table);
    add_filter<T, 3, 2, 32, false, 3, 5>(table);
    add_filter<T, 3, 1, 64, false, 3, 3>(table);
    add_filter<T, 7, 2, 32, true, 3, 3>(table);
  }
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_filters<__half>(table);
  add_filters<__nv_bfloat16>(table);
  add_filters<float>(table);
  sm80_stem::add_kernels(table);
}

}  // namespace onnxfuse::sm80_image

#include "kernels/stem/image.cuh"
#include "kernels/stem/sm80/products.cuh"

namespace onnxfuse::sm80_stem {
void add_kernels(KernelTable& table);
}

namespace onnxfuse::sm80_image {
namespace {

// Registers decide how many products' weights are held, and how many blocks are resident.
template <class T, int kHeight, int kStride, int kColumns, bool kPools = false,
          bool kConverts = false>
void add_filter(KernelTable& table) {
  constexpr int kSlots = kHeight == 3 ? 3 : 6;
  constexpr int kAll = image::Window<T, kHeight, kStride, kSlots>::kProducts;
  constexpr int kHeld = kHeight == 3 || sizeof(T) == 4 ? 0 : kColumns == 32 ? kAll : 4;
  constexpr int kBlocks = kHeight > 3 ? 2 : 6;
  image::add_kernel<T, kHeight, kStride, kSlots, kColumns, kPools,
                    stem::WarpProducts<T, kColumns, kHeld>, kConverts, kBlocks,
                    (kHeight > 3 ? 1 : 2)>(table);
}

// Two blocks of 32 filters are nearly as fast as one of 64. The build's budget leaves the rarer
// windows to float16; in other types the general stem runs them.
template <class T> void add_filters(KernelTable& table) {
  add_filter<T, 3, 1, 32>(table);
  add_filter<T, 3, 2, 32>(table);
  add_filter<T, 7, 2, 64, true>(table);
  if constexpr (std::is_same_v<T, __half>) {
    add_filter<T, 6, 2, 32>(table);
    add_filter<T, 7, 1, 32>(table);
    add_filter<T, 7, 2, 32>(table);
  }
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_filters<__half>(table);
  add_filters<__nv_bfloat16>(table);
  add_filters<float>(table);
  add_filter<__half, 3, 1, 32, false, true>(table);
  add_filter<__half, 3, 2, 32, false, true>(table);
  add_filter<__half, 7, 2, 64, true, true>(table);
  sm80_stem::add_kernels(table);
}

}  // namespace onnxfuse::sm80_image

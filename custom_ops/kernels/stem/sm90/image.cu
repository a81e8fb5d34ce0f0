#include "kernels/stem/image.cuh"
#include "kernels/stem/sm90/pooled.cuh"
#include "kernels/stem/sm90/products.cuh"

namespace onnxfuse::sm90_image {
namespace {

// Registers decide this.
constexpr int blocks_per_sm(int size, int height, int columns) {
  return height > 4 ? (size == 4 ? 2 : 3) : columns > 32 ? 4 : 6;
}

template <class T, int kHeight, int kStride, int kSlots, int kColumns, bool kPools = false,
          bool kConverts = false>
void add_filter(KernelTable& table) {
  image::add_kernel<T, kHeight, kStride, kSlots, kColumns, kPools,
                    stem::WarpgroupProducts<T, kColumns>, kConverts,
                    blocks_per_sm(sizeof(T), kHeight, kColumns),
                    (sizeof(T) == 4 && kHeight > 3 ? 1 : 2)>(table);
}

template <class T> void add_filters(KernelTable& table) {
  add_filter<T, 3, 1, 3, 32>(table);
  add_filter<T, 3, 1, 3, 64>(table);
  add_filter<T, 3, 2, 3, 32>(table);
  add_filter<T, 3, 2, 3, 64>(table);
  add_filter<T, 6, 2, 6, 32>(table);
  add_filter<T, 7, 1, 6, 32>(table);
  add_filter<T, 7, 2, 6, 32>(table);
  add_filter<T, 7, 2, 6, 64>(table);
  add_filter<T, 7, 2, 6, 64, true>(table);
  if constexpr (sizeof(T) == 2) {
    add_filter<T, 4, 4, 3, 64>(table);
    add_filter<T, 7, 4, 6, 32>(table);
    add_filter<T, 9, 1, 7, 32>(table);
    image::pooled::add_kernel<T, 112>(table);
  }
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_filters<__half>(table);
  add_filters<__nv_bfloat16>(table);
  add_filters<float>(table);
  add_filter<__half, 3, 1, 3, 32, false, true>(table);
  add_filter<__half, 3, 2, 3, 32, false, true>(table);
  add_filter<__half, 6, 2, 6, 32, false, true>(table);
  add_filter<__half, 7, 2, 6, 32, false, true>(table);
  add_filter<__half, 7, 2, 6, 64, true, true>(table);
}

}  // namespace onnxfuse::sm90_image

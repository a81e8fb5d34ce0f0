// ChannelGather. A thread fills one word of the output's channels for a few pixels, so it looks up
// its indices only once, before the kernel ahead has finished. It loads single elements, but the
// threads of a warp read the same few pixels, whose lines L1 then holds.
#include "kernels/device/divisor.hpp"
#include "kernels/memory/elementwise.cuh"
#include "ops/channel_gather.hpp"

namespace onnxfuse {
namespace gathering {

using namespace elementwise;

constexpr int kPixels = 4;

struct Arguments {
  const void* input;
  const int32_t* indices;
  void* output;
  unsigned items, pixels, groups;  // a thread's pixels are group, group + groups, and so on
  unsigned input_channels;
  Divisor columns;  // the words in a pixel of the output
  int constant_indices;
};

// Lays elements, each in the low bits of a register, side by side.
template <class Word, int kCount>
__device__ __forceinline__ Word pack(const uint32_t (&elements)[kCount]) {
  const auto part = [&](int i) {
    if constexpr (sizeof(Word) == 4 * kCount || kCount == 1)
      return elements[i];
    else
      return elements[2 * i] | elements[2 * i + 1] << 16;
  };
  if constexpr (sizeof(Word) == 16)
    return {part(0), part(1), part(2), part(3)};
  else
    return Word(part(0));
}

template <class Element, class Word>
__global__ void __launch_bounds__(kMaxThreads, 1)
    channel_gather_kernel(const __grid_constant__ Arguments a) {
  constexpr int kCount = sizeof(Word) / sizeof(Element);
  release_next_kernel();
  if (item_index() >= a.items) return;
  int group = int(item_index());
  const int column = a.columns.peel(group);
  if (!a.constant_indices) wait_for_inputs();
  // Every index outside the input, negative or not, becomes input_channels.
  unsigned sources[kCount], all_sources = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sources[i] = min(unsigned(a.indices[column * kCount + i]), a.input_channels);
    all_sources |= sources[i];
  }
  wait_knowing(all_sources);

  const Element* input = static_cast<const Element*>(a.input);
  uint32_t elements[kPixels][kCount];
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    const unsigned pixel = group + p * a.groups;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool present = pixel < a.pixels && sources[i] < a.input_channels;
      elements[p][i] = present ? input[pixel * a.input_channels + sources[i]] : 0;
    }
  }
#pragma unroll
  for (int p = 0; p < kPixels; ++p)
    if (const unsigned pixel = group + p * a.groups; pixel < a.pixels)
      static_cast<Word*>(a.output)[pixel * a.columns.value() + column] = pack<Word>(elements[p]);
}

template <class Element, class Word>
void launch_gather(const ChannelGather& gather, const Device& device, cudaStream_t stream) {
  const int64_t columns = gather.output_channels / int64_t{sizeof(Word) / sizeof(Element)};
  const int64_t groups = is_large(gather.pixels * columns, device)
                             ? ceil_div<int64_t>(gather.pixels, kPixels)
                             : gather.pixels;
  const Arguments a{.input = gather.input,
                    .indices = gather.indices,
                    .output = gather.output,
                    .items = unsigned(groups * columns),
                    .pixels = unsigned(gather.pixels),
                    .groups = unsigned(groups),
                    .input_channels = unsigned(gather.input_channels),
                    .columns = Divisor(columns),
                    .constant_indices = gather.constant_indices};
  launch(channel_gather_kernel<Element, Word>, cover(a.items, device), device, stream, a);
}

}  // namespace gathering

const char* run_on_gpu(const ChannelGather& gather, const Device& device, cudaStream_t stream) {
  using namespace gathering;
  require_countable(gather.pixels * gather.input_channels);
  require_countable(gather.pixels * gather.output_channels);
  const int size = size_of(gather.type);
  const int bytes = access_bytes(gather.output_channels * size, {gather.output});
  const auto run =
      size == 4 ? (bytes == 16 ? launch_gather<uint32_t, uint4> : launch_gather<uint32_t, uint32_t>)
      : bytes == 16 ? launch_gather<uint16_t, uint4>
      : bytes >= 4  ? launch_gather<uint16_t, uint32_t>
                    : launch_gather<uint16_t, uint16_t>;
  run(gather, device, stream);
  return "channel_gather";
}

}  // namespace onnxfuse

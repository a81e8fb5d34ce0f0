// ChannelConcat and ChannelSplit. The slices are laid side by side as columns of words, and a
// thread copies one column for a few pixels. So a warp is contiguous on the joined side, and the
// thread looks up its slice only once, before the kernel ahead has finished.
#include <algorithm>
#include <span>

#include "kernels/device/divisor.hpp"
#include "kernels/memory/elementwise.cuh"
#include "ops/channel_copy.hpp"

namespace onnxfuse {
namespace copying {

using namespace elementwise;

// The table is a kernel parameter, so a short one is quicker to launch.
constexpr int kFewSlices = 8, kManySlices = 64;
constexpr int kPixels = 4;

template <class Word> struct Columns {
  const Word* from;
  Word* to;
  unsigned from_pitch, to_pitch;
};

template <class Word, int kCapacity> struct Arguments {
  unsigned items, pixels, groups;  // a thread's pixels are group, group + groups, and so on
  Divisor columns;
  int first_column[kCapacity];  // INT32_MAX past the last slice
  Columns<Word> slices[kCapacity];
};

template <class Word, int kCapacity>
__global__ void __launch_bounds__(kMaxThreads, 1)
    channel_copy_kernel(const __grid_constant__ Arguments<Word, kCapacity> a) {
  release_next_kernel();
  if (item_index() >= a.items) return;
  int group = int(item_index());
  int column = a.columns.peel(group), index = 0;
#pragma unroll
  for (int step = kCapacity / 2; step > 0; step /= 2)
    if (a.first_column[index + step] <= column) index += step;
  column -= a.first_column[index];
  const Columns<Word> slice = a.slices[index];
  wait_knowing(column, slice.from_pitch, slice.to_pitch);

  Word words[kPixels];
#pragma unroll
  for (int p = 0; p < kPixels; ++p)
    if (const unsigned pixel = group + p * a.groups; pixel < a.pixels)
      words[p] = slice.from[pixel * slice.from_pitch + column];
#pragma unroll
  for (int p = 0; p < kPixels; ++p)
    if (const unsigned pixel = group + p * a.groups; pixel < a.pixels)
      slice.to[pixel * slice.to_pitch + column] = words[p];
}

template <class Word, int kCapacity>
void launch_copy(int64_t pixels, std::span<const ChannelSlice> slices, const Device& device,
                 cudaStream_t stream) {
  constexpr int64_t kWord = sizeof(Word);
  Arguments<Word, kCapacity> a{};
  std::fill_n(a.first_column, kCapacity, INT32_MAX);
  int64_t columns = 0;
  for (size_t i = 0; i < slices.size(); ++i) {
    const ChannelSlice& slice = slices[i];
    require_countable(pixels * (std::max(slice.from_pitch, slice.to_pitch) / kWord));
    a.first_column[i] = int(columns);
    a.slices[i] = {reinterpret_cast<const Word*>(slice.from), reinterpret_cast<Word*>(slice.to),
                   unsigned(slice.from_pitch / kWord), unsigned(slice.to_pitch / kWord)};
    columns += slice.bytes / kWord;
  }
  require_countable(pixels * columns);
  const int64_t groups =
      is_large(pixels * columns, device) ? ceil_div<int64_t>(pixels, kPixels) : pixels;
  a.items = unsigned(groups * columns);
  a.pixels = unsigned(pixels);
  a.groups = unsigned(groups);
  a.columns = Divisor(columns);
  launch(channel_copy_kernel<Word, kCapacity>, cover(a.items, device), device, stream, a);
}

template <class Word>
void copy_words(const ChannelCopy& copy, const Device& device, cudaStream_t stream) {
  std::span rest = copy.slices;
  if (rest.size() <= kFewSlices)
    return launch_copy<Word, kFewSlices>(copy.pixels, rest, device, stream);
  while (!rest.empty()) {
    const size_t count = std::min<size_t>(rest.size(), kManySlices);
    launch_copy<Word, kManySlices>(copy.pixels, rest.first(count), device, stream);
    rest = rest.subspan(count);
  }
}

}  // namespace copying

const char* run_on_gpu(const ChannelCopy& copy, const Device& device, cudaStream_t stream) {
  using namespace copying;
  int bytes = 16;
  for (const ChannelSlice& slice : copy.slices)
    bytes = access_bytes(bytes | slice.bytes | slice.from_pitch | slice.to_pitch,
                         {slice.from, slice.to});
  const auto run = bytes == 16  ? copy_words<uint4>
                   : bytes == 8 ? copy_words<uint2>
                   : bytes == 4 ? copy_words<uint32_t>
                   : bytes == 2 ? copy_words<uint16_t>
                                : copy_words<uint8_t>;
  run(copy, device, stream);
  return "channel_copy";
}

}  // namespace onnxfuse

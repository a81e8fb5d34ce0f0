// Stores a convolution's result narrowed, shuffled, channels-first or as float32, for the kernels
// that cannot. The threads cover the output, whose pixels each come from one run of the result.
#include <algorithm>

#include "kernels/device/architecture.cuh"
#include "kernels/memory/strips.cuh"
#include "ops/conv_buffers.hpp"

namespace onnxfuse {
namespace {

using namespace elementwise;

constexpr int kEach = 16, kTile = kMaxThreads * kEach;  // elements
constexpr int kMostChannels = 64, kMostPixels = 512;    // in a tile

// Counts in units of `unit` elements.
struct Sources {
  Divisor height, width, factors[3];  // the sizes are the output's
  int filters, channels, result_height, result_width, result_area;
  bool shuffles;

  Sources(const ConvProblem& p, int unit)
      : height(p.axes[1].output * p.store.shuffle[1]),
        width(p.axes[2].output * p.store.shuffle[2]),
        filters(int(p.filters / unit)),
        channels(int(p.stored_channels() / unit)),
        result_height(int(p.axes[1].output)),
        result_width(int(p.axes[2].output)),
        result_area(int(p.output_area())),
        shuffles(p.store.phases() > 1) {
    for (int i = 0; i < 3; ++i) factors[i] = Divisor(p.store.shuffle[i]);
  }

  // Where the channels of a pixel of the output start in the result.
  __device__ int at(int sample, int pixel) const {
    int phase = 0;
    if (shuffles) {
      int w = width.peel(pixel), h = height.peel(pixel);
      phase = factors[0].peel(pixel);
      phase = phase * factors[1].value() + factors[1].peel(h);
      phase = phase * factors[2].value() + factors[2].peel(w);
      pixel = (pixel * result_height + h) * result_width + w;
    }
    return (sample * result_area + pixel) * filters + phase * channels;
  }
};

struct Vectors {
  const uint4* result;
  uint4* y;
  Sources sources;
  Strips strips;
  int pitch;
};

// A channels-last output of the result's type, whose pixels are whole vectors.
template <int kPixels>
__global__ void __launch_bounds__(kMaxThreads, 1) store_vectors(const __grid_constant__ Vectors a) {
  release_next_kernel();
  if (!a.strips.has_work()) return;
  const Strips::Place place = a.strips.place();
  int sources[kPixels], all = 0;
#pragma unroll
  for (int i = 0; i < kPixels; ++i)
    all |= sources[i] = a.sources.at(place.sample, a.strips.pixel(place, i)) + place.vector;
  wait_knowing(all);
  uint4 values[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i) values[i] = a.result[sources[i]];
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    const int pixel = place.sample * a.strips.area() + a.strips.pixel(place, i);
    if (a.strips.exists(place, i)) a.y[pixel * a.pitch + place.vector] = values[i];
  }
}

struct Tiles {
  const void* result;
  void* y;
  Sources sources;
  Divisor channels, pixels;  // in a tile
  Divisor across, down;      // tiles in a sample
  int area, pitch;
  bool channels_first, backwards;
};

// Any output, an element at a time. A warp reads along the channels. For a channels-first output
// the tile then turns in shared memory, so that it writes along the pixels.
template <class T, class Output>
__global__ void __launch_bounds__(kMaxThreads, 4) store_tiles(const __grid_constant__ Tiles a) {
  if constexpr (!kHasType<T>) return absent();
  __shared__ int starts[kMostPixels];
  __shared__ float tile[kTile + kMostPixels];
  release_next_kernel();
  int sample = int(block_index(a.backwards));
  const int first_channel = a.across.peel(sample) * a.channels.value();
  const int first_pixel = a.down.peel(sample) * a.pixels.value();
  const int channels = min(a.channels.value(), a.sources.channels - first_channel);
  const int pixels = min(a.pixels.value(), a.area - first_pixel);
  for (int i = threadIdx.x; i < pixels; i += kMaxThreads)
    starts[i] = a.sources.at(sample, first_pixel + i) + first_channel;
  __syncthreads();

  // A thread has one channel, and `visit(i, pixel)` gets its pixels.
  int row = threadIdx.x;
  const int channel = a.channels.peel(row), rows = a.channels.divide(kMaxThreads);
  const int end = row < rows && channel < channels ? pixels : 0;
  const auto for_pixels = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (row + i * rows < end) visit(i, row + i * rows);
  };
  wait_for_inputs();
  T values[kEach];
  for_pixels([&](int i, int pixel) {
    values[i] = static_cast<const T*>(a.result)[starts[pixel] + channel];
  });
  Output* y = static_cast<Output*>(a.y);
  if (!a.channels_first) {
    y += (sample * a.area + first_pixel) * a.pitch + first_channel + channel;
    return for_pixels([&](int i, int pixel) { y[pixel * a.pitch] = Output(values[i]); });
  }

  const int pitch = a.channels.value() | 1;  // an odd one spreads a column over all banks
  for_pixels([&](int i, int pixel) { tile[pixel * pitch + channel] = float(values[i]); });
  __syncthreads();
  y += (sample * a.sources.channels + first_channel) * a.area + first_pixel;
#pragma unroll 4
  for (int i = threadIdx.x; i < channels * a.pixels.value(); i += kMaxThreads) {
    int plane = i;
    const int pixel = a.pixels.peel(plane);
    if (pixel < pixels) y[plane * a.area + pixel] = Output(tile[pixel * pitch + plane]);
  }
}

void launch_vectors(const ResultStore& step, const Device& device, cudaStream_t stream) {
  constexpr int kSeveral = 4;
  const ConvProblem& p = step.problem;
  const int unit = 16 / size_of(p.types.output);
  const int64_t area = p.output_area() * p.store.phases(), vectors = p.stored_channels() / unit;
  const bool several = is_large(p.batch * area * vectors, device);
  const Vectors a{static_cast<const uint4*>(step.result), static_cast<uint4*>(step.output),
                  Sources(p, unit), Strips(p.batch, area, vectors, several ? kSeveral : 1),
                  int(p.stored_pitch() / unit)};
  launch(several ? store_vectors<kSeveral> : store_vectors<1>, a.strips.shape(device), device,
         stream, a);
}

template <class T>
void launch_tiles(const ResultStore& step, const Device& device, cudaStream_t stream) {
  const ConvProblem& p = step.problem;
  const int64_t area = p.output_area() * p.store.phases();
  const int64_t across = ceil_div<int64_t>(p.stored_channels(), kMostChannels);
  const int64_t channels = ceil_div(p.stored_channels(), across);
  const int64_t pixels = std::min<int64_t>(kMaxThreads / channels * kEach / 32 * 32, kMostPixels);
  const int64_t down = ceil_div(area, pixels);
  const Tiles a{step.result,
                step.output,
                Sources(p, 1),
                Divisor(channels),
                Divisor(pixels),
                Divisor(across),
                Divisor(down),
                int(area),
                int(p.stored_pitch()),
                p.store.channels_first,
                !last_launch_went_backwards};
  launch(
      p.types.output == DataType::kFloat32 ? store_tiles<T, float> : store_tiles<T, T>,
      {.grid = unsigned(p.batch * down * across), .block = kMaxThreads, .backwards = a.backwards},
      device, stream, a);
}

}  // namespace

const char* run_on_gpu(const ResultStore& step, const Device& device, cudaStream_t stream) {
  const ConvProblem& p = step.problem;
  require_countable(p.output_pixels() * p.filters);
  require_countable(extent_of(p, Operand::kY).elements);
  const int64_t pitches =
      (p.filters | p.stored_channels() | p.output_gap) * size_of(p.types.output);
  if (!p.store.channels_first && p.types.output == p.types.weights &&
      access_bytes(pitches, {step.result, step.output}) == 16) {
    launch_vectors(step, device, stream);
    return "store_vectors";
  }
  with_type(p.types.weights, [&]<class T>(T) { launch_tiles<T>(step, device, stream); });
  return "store_tiles";
}

}  // namespace onnxfuse

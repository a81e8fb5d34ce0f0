// Stores a convolution's result narrowed, shuffled, channels-first or as float32, for the kernels
// that cannot. The threads cover the output, whose pixels each come from one run of the result.
#include <algorithm>

#include "kernels/device/vector.cuh"
#include "kernels/memory/strips.cuh"
#include "ops/conv_buffers.hpp"

namespace onnxfuse {
namespace storing {

using namespace elementwise;

constexpr int kEach = 16, kTile = kMaxThreads * kEach;  // elements
constexpr int kMostChannels = 64, kMostPixels = 512;    // in a tile

constexpr int kRun = 8, kLoads = 4, kPlaneTile = kMaxThreads * kLoads * kRun, kMostLines = 256;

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

struct Planes {
  const void* result;
  void* y;
  Divisor vectors, runs;  // of a tile's pixel, and of its line
  Divisor across, down;   // tiles in a sample
  Divisor channels, factors[3];
  Divisor row,
      height;  // the elements in a row of the output, and the rows in a plane of the result
  int filters, kept, pixels, area, plane, pitch;
  bool backwards;
};

// A channels-first output of a 16-bit result, in whole vectors on both sides. A tile is some pixels
// by a slab of filters, which is all of them in a shuffle. Shared memory holds it as lines, one for
// each channel and each phase but those along the width.
template <class T, class Output>
__global__ void __launch_bounds__(kMaxThreads, 4) store_planes(const __grid_constant__ Planes a) {
  if constexpr (!kHasType<T>) return absent();
  __shared__ uint32_t words[kPlaneTile / 2 + kMostLines];
  release_next_kernel();
  int sample = int(block_index(a.backwards)), row = threadIdx.x;
  const int slab = a.vectors.value() * kRun, first_filter = a.across.peel(sample) * slab;
  const int first_pixel = a.down.peel(sample) * a.pixels,
            pixels = min(a.pixels, a.area - first_pixel);
  const int filter = a.vectors.peel(row) * kRun, rows = a.vectors.divide(kMaxThreads);
  const int filters = min(slab, a.kept - first_filter), spread = a.factors[2].value();
  const int end = row < rows && filter < filters ? pixels : 0;
  const T* from = static_cast<const T*>(a.result) + (sample * a.area + first_pixel) * a.filters +
                  first_filter + filter;
  wait_knowing(end);
  uint4 loaded[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    if (row + i * rows < end)
      loaded[i] = *reinterpret_cast<const uint4*>(from + (row + i * rows) * a.filters);
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    int phase = filter + j;
    const int channel = a.channels.peel(phase), along = a.factors[2].peel(phase);
    uint16_t* to =
        reinterpret_cast<uint16_t*>(words + (phase * a.channels.value() + channel) * a.pitch) +
        along;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t pairs[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
      if (row + i * rows < end && filter + j < filters)
        to[(row + i * rows) * spread] = uint16_t(pairs[j / 2] >> j % 2 * 16);
    }
  }
  __syncthreads();

  Output* y = static_cast<Output*>(a.y) + (sample * a.channels.value() + first_filter) * a.plane;
  const int items = a.factors[2].divide(filters) * a.runs.value();
#pragma unroll 2
  for (int item = threadIdx.x; item < items; item += kMaxThreads) {
    int line = item;
    const int run = a.runs.peel(line);
    if (run * kRun >= pixels * spread) continue;
    Vector<T, kRun> values;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) values.words[i] = words[line * a.pitch + run * kRun / 2 + i];
    int d = first_pixel * spread + run * kRun;
    const int w = a.row.peel(d), h = a.height.peel(d);
    const int channel = a.channels.peel(line), below = a.factors[1].peel(line);
    const int stored_row =
        ((d * a.factors[0].value() + line) * a.height.value() + h) * a.factors[1].value() + below;
    Output* to = y + (channel * a.plane + stored_row * a.row.value() + w);
    if constexpr (std::is_same_v<T, Output>) {
      values.store(to);
    } else {
      float wide[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) wide[i] = values[i];
      Vector<float, kRun>::from_floats(wide).store(to);
    }
  }
}

// Without a shuffle, a plane counts as one row.
int64_t row_of(const ConvProblem& p) {
  return p.store.phases() > 1 ? p.axes[2].output * p.store.shuffle[2] : p.output_area();
}

bool suits_planes(const ResultStore& step) {
  const ConvProblem& p = step.problem;
  return p.store.channels_first && size_of(p.types.weights) == 2 &&
         access_bytes(2 * (p.filters | row_of(p)), {step.result, step.output}) == 16 &&
         (p.store.phases() == 1 || p.filters - p.store.dropped <= kMostLines);
}

template <class T>
void launch_planes(const ResultStore& step, const Device& device, cudaStream_t stream) {
  const ConvProblem& p = step.problem;
  const auto& [deep, high, spread] = p.store.shuffle;
  const bool shuffles = p.store.phases() > 1;
  const int64_t kept = p.filters - p.store.dropped, all = ceil_div<int64_t>(kept, kRun);
  const int64_t across = shuffles ? 1 : ceil_div<int64_t>(all, kMostChannels / kRun);
  const int64_t vectors = ceil_div(all, across), pixels = kMaxThreads / vectors * kLoads / 16 * 16;
  const int64_t down = ceil_div(p.output_area(), pixels);
  const Planes a{.result = step.result,
                 .y = step.output,
                 .vectors = Divisor(vectors),
                 .runs = Divisor(pixels * spread / kRun),
                 .across = Divisor(across),
                 .down = Divisor(down),
                 .channels = Divisor(p.stored_channels()),
                 .factors = {Divisor(deep), Divisor(high), Divisor(spread)},
                 .row = Divisor(row_of(p)),
                 .height = Divisor(shuffles ? p.axes[1].output : 1),
                 .filters = int(p.filters),
                 .kept = int(kept),
                 .pixels = int(pixels),
                 .area = int(p.output_area()),
                 .plane = int(p.output_area() * p.store.phases()),
                 .pitch = int(pixels * spread / 2 + 1),  // an odd one spreads lines over the banks
                 .backwards = !last_launch_went_backwards};
  launch(
      p.types.output == DataType::kFloat32 ? store_planes<T, float> : store_planes<T, T>,
      {.grid = unsigned(p.batch * down * across), .block = kMaxThreads, .backwards = a.backwards},
      device, stream, a);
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
  // Where a pixel keeps its place, all count as one sample, so that small ones fill their tiles.
  const int64_t batch = p.store.channels_first || p.store.phases() > 1 ? p.batch : 1;
  const int64_t area = p.output_pixels() / batch * p.store.phases();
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
  launch(p.types.output == DataType::kFloat32 ? store_tiles<T, float> : store_tiles<T, T>,
         {.grid = unsigned(batch * down * across), .block = kMaxThreads, .backwards = a.backwards},
         device, stream, a);
}

}  // namespace storing

const char* run_on_gpu(const ResultStore& step, const Device& device, cudaStream_t stream) {
  using namespace storing;
  const ConvProblem& p = step.problem;
  if (p.types.output == DataType::kUInt8) return run_on_gpu(step.as_requantize(), device, stream);
  require_countable(p.output_pixels() * p.filters);
  require_countable(extent_of(p, Operand::kY).elements);
  const int64_t pitches =
      (p.filters | p.stored_channels() | p.output_gap) * size_of(p.types.output);
  if (!p.store.channels_first && p.types.output == p.types.weights &&
      access_bytes(pitches, {step.result, step.output}) == 16) {
    launch_vectors(step, device, stream);
    return "store_vectors";
  }
  return with_type(p.types.weights, [&]<class T>(T) -> const char* {
    if constexpr (sizeof(T) == 2)
      if (suits_planes(step)) return launch_planes<T>(step, device, stream), "store_planes";
    return launch_tiles<T>(step, device, stream), "store_tiles";
  });
}

}  // namespace onnxfuse

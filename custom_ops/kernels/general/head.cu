#include "kernels/device/address.cuh"
#include "kernels/device/copies.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/epilogue/general.cuh"
#include "kernels/general/head.hpp"

namespace onnxfuse::head {
namespace {

// The weights are the products' left operand and the pixels their right one. Lane l holds run l % 4
// of a chunk, of the columns or pixels l / 4 and l / 4 + 8, and each half of a run is one product.
template <class T, int kColumns> struct ThreadBlock {
  static constexpr int kRun = 16 / sizeof(T), kChunk = 4 * kRun;
  static constexpr int kStrips = strips_for(kColumns), kGroups = kColumns / 16;
  static constexpr int kStepRuns = kColumns * 4;  // of the weights
  static constexpr int kAtOnce = 4;               // filters in the epilogue
  using Run = Vector<T, kRun>;
  using Sums = float[kStrips][2][kGroups][4];

  struct Strip {
    Run runs[2];
  };

  struct Tile {
    int sample, z, y, x;  // the last two count tiles
  };

  const Params& p;
  char* memory;

  __device__ __forceinline__ Header& header() const { return *reinterpret_cast<Header*>(memory); }
  __device__ __forceinline__ uint4* weights() const {
    return reinterpret_cast<uint4*>(&header() + 1);
  }
  __device__ __forceinline__ float* staged() const {
    return reinterpret_cast<float*>(memory + p.sums_offset);
  }
  __device__ __forceinline__ float* affine() const {
    return reinterpret_cast<float*>(memory + p.affine_offset);
  }
  __device__ __forceinline__ int* sources() const {
    return reinterpret_cast<int*>(memory + p.sources_offset);
  }
  __device__ __forceinline__ int first_filter() const {
    return blockIdx.y * p.block_filters.value();
  }
  __device__ __forceinline__ int filters() const {
    return min(p.block_filters.value(), p.filters - first_filter());
  }

  __device__ __forceinline__ Tile tile_at(int index) const {
    Tile tile{p.backwards ? p.tiles - 1 - index : index};
    tile.x = p.x.tiles.peel(tile.sample), tile.y = p.y.tiles.peel(tile.sample);
    tile.z = p.out.extents[0].peel(tile.sample);
    return tile;
  }

  __device__ __forceinline__ void write_header() const {
    if (threadIdx.x >= kMaxColumns) return;
    int rest = first_filter() + threadIdx.x;
    header().bias[threadIdx.x] = bias_of(p.out, rest);
    int64_t offset = p.shuffled_filters.peel(rest) * p.channel_stride;
#pragma unroll
    for (int i = 2; i >= 0; --i) offset += p.shuffle[i].peel(rest) * p.shuffle_strides[i];
    header().offsets[threadIdx.x] = offset;
  }

  // Writes the weights as the lanes will read them: by depth, chunk, slide and group of columns.
  __device__ __forceinline__ void arrange_weights() const {
    const int lane = threadIdx.x % 32, taps = p.y.taps.value() * p.x.taps.value();
    const int count = p.depth_taps * p.chunks.value() * p.slides.value() * kGroups;
#pragma unroll 2
    for (int index = threadIdx.x / 32; index < count; index += blockDim.x / 32) {
      int depth = index / kGroups;
      const int slide = p.slides.peel(depth);
      const int channel = p.chunks.peel(depth) * kChunk + lane % 4 * kRun;
      uint32_t words[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        int tap = index % kGroups * 16 + i * 8 + lane / 4;
        const int filter = p.block_filters.peel(tap);
        const int row =
            (first_filter() + filter) * p.window + (depth * p.slides.value() + slide) * taps + tap;
        if (tap < taps && filter < filters() && channel < p.channels) {
          const Run run = Run::load(static_cast<const T*>(p.weights) + row * p.channels + channel);
          memcpy(words[i], &run, sizeof run);
        }
        if constexpr (sizeof(T) == 4)
          for (uint32_t& word : words[i]) word = round_to_tf32(__uint_as_float(word));
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        weights()[(index * 2 + i / 2) * 32 + lane] = {words[0][i], words[1][i], words[0][i + 1],
                                                      words[1][i + 1]};
    }
  }

  // Writes the pixel within a slice that each position reads, or -1.
  __device__ __forceinline__ void find_sources(const Tile& tile) const {
    const auto source = [&](const AxisWalk& axis, int index, int own) {
      const int at = axis.first_input + index * axis.step + own;
      return at > axis.last_input ? -1 : padded_position(p.pad_mode, at, axis.input);
    };
#pragma unroll 1
    for (int position = threadIdx.x; position < p.positions; position += blockDim.x) {
      int row = position;
      const int x = source(p.x, tile.x, p.tile_width.peel(row)), y = source(p.y, tile.y, row);
      sources()[position] = (x | y) < 0 ? -1 : y * p.x.input + x;
    }
  }

  __device__ __forceinline__ void copy_affine(int sample) const {
#pragma unroll 1
    for (int channel = threadIdx.x; channel < p.channels; channel += blockDim.x) {
      const int64_t at = sample * p.scale_stride + channel;
      const float scale = p.input_scale ? p.input_scale[at] : 1;
      const float shift = p.input_shift ? p.input_shift[at] : -0.f;
      affine()[channel] = scale, affine()[p.channels + channel] = shift;
    }
  }

  // The slice of the input that a tap reads, or -1.
  __device__ __forceinline__ int source_slice(int z, int tap) const {
    int slice = z * p.depth_stride.value() + tap * p.depth_dilation - p.depth_pad;
    if (p.transposed) {
      const int spread = z + p.depth_pad - tap * p.depth_dilation;
      slice = abs(spread);
      if (p.depth_stride.peel(slice) != 0) return -1;
      if (spread < 0) slice = -slice;
    }
    return padded_position(p.pad_mode, slice, p.depth_input);
  }

  // Applies the prologue to a strip, and rounds it for the products. Padding stays zero.
  template <bool kCommon>
  __device__ __forceinline__ void prepare(Strip& strip, const bool (&exists)[2],
                                          int channel) const {
    float values[2 * kRun];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) values[i] = strip.runs[i / kRun][i % kRun];
    if (p.input_scale || p.input_shift) {
      const auto scale = Vector<float, kRun>::load(affine() + channel);
      const auto shift = Vector<float, kRun>::load(affine() + p.channels + channel);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i)
        values[i] = fmaf(values[i], scale[i % kRun], shift[i % kRun]);
    }
    const ActivationKind kind = p.input_activation.kind;
    if constexpr (kCommon) {
      const float alpha = p.input_activation.alpha;
      if (kind == ActivationKind::kSilu)
        detail::map(values, [](float x) { return common::silu<T>(x); });
      else if (kind == ActivationKind::kLeakyRelu)
        detail::map(values, [&](float x) { return x < 0 ? alpha * x : x; });
      else if (kind == ActivationKind::kRelu)
        detail::map(values, [](float x) { return max_keeping_nan(x, 0); });
    } else if (kind == ActivationKind::kSnake) {
      const auto slope = Vector<float, kRun>::load(p.input_slope + channel);
      const auto frequency = Vector<float, kRun>::load(p.input_frequency + channel);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i)
        values[i] = snake(values[i], slope[i % kRun], frequency[i % kRun]);
    } else {
      activate(p.input_activation, values, [](int) { return 0.f; });
    }
    if constexpr (sizeof(T) == 4)
      for (float& value : values) value = __uint_as_float(round_to_tf32(value));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      strip.runs[i] = exists[i] ? Run::from_floats(values + i * kRun) : Run{};
  }

  __device__ __forceinline__ void multiply(Sums& sums, const Strip (&strips)[kStrips],
                                           const uint4* step) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int group = i % kGroups, half = i / kGroups;
      const uint4 loaded = step[(group * 2 + half) * 32];
      const uint32_t a[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int j = 0; j < 2 * kStrips; ++j) {
        uint32_t b[4];
        memcpy(b, &strips[j / 2].runs[j % 2], sizeof b);
        mma<T>(sums[j / 2][j % 2][group], a, b[2 * half], b[2 * half + 1]);
      }
    }
  }

  // Adds one chunk of one slice. The strips form a queue, which takes one in for each slide.
  __device__ __forceinline__ void add_chunk(Sums& sums, const T* slice, const int* own_sources,
                                            int channel, const uint4* step) const {
    const char* first = opaque_address(reinterpret_cast<const char*>(slice + channel));
    const bool inside = channel < p.channels;
    const auto source_of = [&](int strip, int i) {
      return own_sources[strip * p.strip_step + i * 8];
    };
    const auto load = [&](int strip) {
      Strip loaded;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int pixel = source_of(strip, i);
        const uint4 run =
            load_or_zeros(first + uint64_t{unsigned(pixel)} * unsigned(p.input_pitch * sizeof(T)),
                          inside && pixel >= 0);
        memcpy(&loaded.runs[i], &run, sizeof run);
      }
      return loaded;
    };
    const auto finish_strip = [&](auto common, Strip& strip, int index) {
      prepare<common>(strip,
                      {inside && source_of(index, 0) >= 0, inside && source_of(index, 1) >= 0},
                      inside ? channel : 0);
    };
    Strip strips[kStrips];
    const auto push = [&](const Strip& entering) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) strips[i] = i + 1 < kStrips ? strips[i + 1] : entering;
    };
#pragma unroll
    for (int i = 0; i < kStrips; ++i) strips[i] = load(i);
    if (p.common_prologue) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) finish_strip(std::true_type{}, strips[i], i);
    } else if (p.uncommon_prologue) {
#pragma unroll 1
      for (int i = 0; i < kStrips; ++i) {
        Strip strip = strips[0];
        finish_strip(std::false_type{}, strip, i);
        push(strip);
      }
    }
    const int end = kStrips + p.slides.value() - 1;
    Strip next{};
    if (kStrips < end) next = load(kStrips);
#pragma unroll 1
    for (int index = kStrips;; ++index, step += kStepRuns) {
      multiply(sums, strips, step);
      if (index == end) return;
      push(next);
      if (index + 1 < end) next = load(index + 1);
      if (p.common_prologue) finish_strip(std::true_type{}, strips[kStrips - 1], index);
    }
  }

  // Stages each column's sums at the warp's positions.
  __device__ __forceinline__ void sum(const Tile& tile) const {
    const int lane = threadIdx.x % 32;
    int top = __shfl_sync(~0u, threadIdx.x / 32, 0);  // shows that the warp stays together
    const int left = p.warps_x.peel(top) * p.warp_width;
    top *= kStrips;
    if (p.x.first_input + tile.x * p.x.step + left > p.x.last_input ||
        p.y.first_input + tile.y * p.y.step + top > p.y.last_input)
      return;
    const int first = top * p.tile_width.value() + left;
    Sums sums = {};
#pragma unroll 1
    for (int tap = 0; tap < p.depth_taps; ++tap) {
      const int z = source_slice(tile.z, tap);
      if (z < 0) continue;
      const T* slice =
          static_cast<const T*>(p.input) +
          int64_t{(tile.sample * p.depth_input + z) * p.y.input * p.x.input} * p.input_pitch;
#pragma unroll 1
      for (int chunk = 0; chunk < p.chunks.value(); ++chunk)
        add_chunk(
            sums, slice, sources() + first + lane / 4, chunk * kChunk + lane % 4 * kRun,
            weights() + (tap * p.chunks.value() + chunk) * p.slides.value() * kStepRuns + lane);
    }
    const int columns = p.y.taps.value() * p.x.taps.value() * p.block_filters.value();
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int column = i * 8 + lane / 4;
      float* const to = staged() + column * p.sums_pitch + first + lane % 4 * 2;
#pragma unroll
      for (int j = 0; j < 2 * kStrips; ++j) {
        const float* pair = sums[j / 2][j % 2][i / 2] + i % 2 * 2;
        if (column < columns)
          *reinterpret_cast<float2*>(to + j / 2 * p.strip_step + j % 2 * 8) = {pair[0], pair[1]};
      }
    }
  }

  // Adds up the taps of output (row, column) of a tile, for `count` filters from `filter` on.
  __device__ __forceinline__ void gather(float (&values)[kAtOnce], int row, int column, int filter,
                                         int count) const {
    const int first_y = p.y.spread.peel(row), first_x = p.x.spread.peel(column);
    const int tap_pitch = p.block_filters.value() * p.sums_pitch;
    const int next = p.x.spread.value() * tap_pitch + p.x.distance;
    row += p.y.lead;
#pragma unroll 1
    for (int y = first_y; y < p.y.taps.value(); y += p.y.spread.value(), row += p.y.distance) {
      const float* from = staged() + filter * p.sums_pitch +
                          (y * p.x.taps.value() + first_x) * tap_pitch +
                          row * p.tile_width.value() + column + p.x.lead;
#pragma unroll 1
      for (int x = first_x; x < p.x.taps.value(); x += p.x.spread.value(), from += next) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          if (i < count) values[i] += from[i * p.sums_pitch];
      }
    }
  }

  __device__ __forceinline__ void store(const Tile& tile) const {
    const int top = p.y.first_output + tile.y * p.y.outputs.value();
    const int left = p.x.first_output + tile.x * p.x.outputs.value();
    const int slice = tile.sample * p.out.extents[0].value() + tile.z;
    const int64_t origin = tile.sample * p.sample_stride + tile.z * p.strides[0];
#pragma unroll 1
    for (int i = threadIdx.x; i < p.y.outputs.value() * p.x.outputs.value(); i += blockDim.x) {
      int row = i;
      const int column = p.x.outputs.peel(row), y = top + row, x = left + column;
      if (unsigned(y) >= p.y.output || unsigned(x) >= p.x.output) continue;
      const int pixel = (slice * p.y.output + y) * p.x.output + x;
      const int64_t at = origin + y * p.strides[1] + x * p.strides[2];
#pragma unroll 1
      for (int own = 0; own < filters(); own += kAtOnce) {
        const int filter = first_filter() + own, count = filters() - own;
        float values[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) values[j] = header().bias[own + j];
        gather(values, row, column, own, count);
        finish(
            p.out, values, filter, [](int j) { return j; },
            [&] {
              Vector<T, kAtOnce> z[] = {
                  load_residual<T, kAtOnce>(p.out, pixel, filter, false, count)};
              combine(p.out, values, z);
            });
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          if (j >= count) break;
          const int64_t index = at + header().offsets[own + j];
          if (sizeof(T) == 4 || p.float_output)
            static_cast<float*>(p.out.output)[index] = values[j];
          else
            static_cast<T*>(p.out.output)[index] = T(values[j]);
        }
      }
    }
  }
};

template <class T, int kColumns>
__global__ __launch_bounds__(32 * warps_per_sm(kColumns),
                             1) void conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  extern __shared__ __align__(1024) char memory[];
  release_next_kernel();
  const ThreadBlock<T, kColumns> block{p, memory};
  if (!p.constant_weights) wait_for_inputs();
  block.write_header();
  block.arrange_weights();
#pragma unroll 1
  for (int index = blockIdx.x, sample = -1; index < p.tiles; index += gridDim.x) {
    const auto tile = block.tile_at(index);
    block.find_sources(tile);
    wait_for_inputs();
    if ((p.input_scale || p.input_shift) && tile.sample != sample)
      block.copy_affine(sample = tile.sample);
    __syncthreads();
    block.sum(tile);
    __syncthreads();
    block.store(tile);
  }
}

template <class T, int... kColumns> void add_widths(KernelTable& table) {
  (add_variants(table, kDataTypeOf<T>, kColumns, conv<T, kColumns>), ...);
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_widths<__half, 16, 32, 64>(table);
  add_widths<__nv_bfloat16, 32, 64>(table);
  add_widths<float, 32, 64>(table);
}

}  // namespace onnxfuse::head

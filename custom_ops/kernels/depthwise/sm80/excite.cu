#include "kernels/depthwise/gate.cuh"
#include "kernels/depthwise/sm80/excite.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"

namespace onnxfuse::sm80_excite {
namespace {

// Columns `first` to `end` of sixteen rows of a matrix, of which kUnits units are in registers at a
// time. A sum does not mind the order of its terms, so a lane takes eight neighbouring columns of a
// unit, in accesses of kRun.
template <class T, int kRun, int kUnits> class Rows {
 public:
  // Starts the first loads.
  __device__ __forceinline__ Rows(const void* matrix, int rows, int columns, int row, int first,
                                  int end)
      : first_(first), end_(end) {
    // Rows past the last repeat it, and their sums go unused.
#pragma unroll
    for (int half = 0; half < 2; ++half)
      from_[half] = static_cast<const T*>(matrix) + own_column() +
                    min(row + int(threadIdx.x) % 32 / 4 + half * 8, rows - 1) * columns;
    load();
  }

  // `vector` is that of sample lane / 4. It has zeros from `end` to a multiple of eight.
  __device__ __forceinline__ void multiply(const T* vector, float (&sums)[4]) {
    float others[4] = {};
#pragma unroll 1
    for (; first_ < end_; first_ += kUnits * kUnit, load()) {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        if (first_ + unit * kUnit >= end_) break;
        const int column = first_ + unit * kUnit + own_column();
        const auto b = column < end_ ? Vector<T, 8>::load(vector + column) : Vector<T, 8>{};
        const uint32_t *upper = words_[unit][0], *lower = words_[unit][1];
        mma<T>(sums, {upper[0], lower[0], upper[1], lower[1]}, b.words[0], b.words[1]);
        mma<T>(others, {upper[2], lower[2], upper[3], lower[3]}, b.words[2], b.words[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += others[i];
  }

 private:
  static __device__ __forceinline__ int own_column() { return threadIdx.x % 4 * 8; }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (first_ + unit * kUnit >= end_) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vector<T, kRun> runs[8 / kRun] = {};
#pragma unroll
        for (int i = 0; i < 8 / kRun; ++i)
          if (const int at = unit * kUnit + i * kRun; at < end_ - first_ - own_column())
            runs[i] = Vector<T, kRun>::load(from_[half] + first_ + at);
        memcpy(words_[unit][half], runs, sizeof(runs));
      }
    }
  }

  const T* from_[2];
  int first_, end_;
  uint32_t words_[kUnits][2][4];
};

// kRun elements of the second layer's weights move at once.
template <class T, int kRun>
__global__ __launch_bounds__(kThreads, 1) void excite(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  extern __shared__ __align__(16) char memory[];
  T *const means = reinterpret_cast<T*>(memory), *const hidden = means + p.hidden_offset / 2;
  float* const parts = reinterpret_cast<float*>(memory + p.parts_offset);
  float* const bias = reinterpret_cast<float*>(memory + p.bias_offset);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), part_size = kSamples * p.depth;
  int group = blockIdx.x, part = warp;
  const int first_output = p.slices.peel(group) * p.outputs, row = p.row_warps.peel(part) * 16;
  const int first_sample = group * p.samples, samples = min(p.samples, p.batch - first_sample);
  const int sample = min(int(threadIdx.x) % 32 / 4, samples - 1);
  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  Rows<T, 8, 8> squeeze(p.squeeze.weights, p.hidden, p.channels, row, part * p.part_channels,
                        min((part + 1) * p.part_channels, p.channels));
  load_biases<kThreads>(p, bias, first_output);
  __pipeline_commit();
  wait_for_inputs();

  gather_means<kThreads>(p, means, first_sample, samples, 0);
  const bool has_outputs = warp * 16 < min(p.outputs, p.channels - first_output);
  Rows<T, kRun, kRun == 8 ? 3 : kRun> excite(p.excite.weights, p.channels, p.hidden,
                                             first_output + warp * 16, 0, has_outputs * p.hidden);
  __pipeline_wait_prior(0);
  __syncthreads();
  if (part < p.parts) {
    float sums[4] = {};
    squeeze.multiply(means + sample * (p.slice + kSkew), sums);
    store_part(p, row, sums, parts + part * part_size);
  }
  __syncthreads();
  const auto read = [&](int i, float2(&shares)[kMostParts]) {
#pragma unroll
    for (int j = 0; j < kMostParts; ++j)
      if (j < p.parts) shares[j] = *reinterpret_cast<const float2*>(parts + j * part_size + i);
  };
  finish_hidden<kThreads>(p, read, bias, hidden, samples);
  __syncthreads();
  const auto add_products = [&](float (&sums)[4]) {
    excite.multiply(hidden + sample * (p.depth + kSkew), sums);
  };
  if (has_outputs)
    write_gate<T>(p, add_products, bias, first_sample, samples, first_output, warp * 16);
}

}  // namespace

Function function_for(DataType type, int run) {
  const auto choose = [&]<class T>(T) -> Function {
    return run == 8 ? excite<T, 8> : run == 2 ? excite<T, 2> : excite<T, 1>;
  };
  return type == DataType::kFloat16 ? choose(__half()) : choose(__nv_bfloat16());
}

}  // namespace onnxfuse::sm80_excite

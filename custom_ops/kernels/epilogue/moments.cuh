// A norm's statistics of the results that a warp stores, gathered over any number of its tiles.
#pragma once

#include "kernels/epilogue/accumulator.cuh"
#include "kernels/memory/moments.hpp"

namespace onnxfuse {

// `Sums` is an Accumulator of a 16-bit type T. Between two calls of flush(), its tiles must have
// the same filters and lie in one sample. Each lane keeps one filter of each chunk.
template <class T, class Sums> class RunningMoments {
  static_assert(sizeof(T) == 2);
  static constexpr int kRun = Sums::kRun, kRows = Sums::kRows, kChunks = Sums::kChunks;

 public:
  // One of the warp's first eight rows must exist if any does. It is the pivot of the tile's sums,
  // which then do not cancel however large the mean is.
  __device__ __forceinline__ void add(const Sums& tile, const typename Sums::Words& words) {
    const int lane = threadIdx.x % 32;
    int rows = 0;
#pragma unroll
    for (const int pixel : tile.pixels) rows += __popc(__ballot_sync(~0u, pixel >= 0));
    if (rows == 0) return;
    const int pivot = __ffs(__ballot_sync(~0u, tile.pixels[0] >= 0)) - 1 + lane % 4;
    const float added = rows / 4;
    const float inverse = __fdividef(1, added), share = __fdividef(added, count_ + added);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      typename Sums::Run pivots = run_at(words, 0, chunk);
#pragma unroll
      for (uint32_t& word : pivots.words) word = __shfl_sync(~0u, word, pivot);
      float sums[kRun] = {}, squares[kRun] = {};
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        typename Sums::Run values = run_at(words, row, chunk);
#pragma unroll
        for (int i = 0; i < kRun / 2; ++i)
          if (tile.pixels[row] < 0) values.words[i] = pivots.words[i];
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float distance = values[i] - pivots[i];
          sums[i] = row ? sums[i] + distance : distance;
          squares[i] = fmaf(distance, distance, squares[i]);
        }
      }
      const float sum = add_across_rows(sums), square = add_across_rows(squares);
      const uint32_t* pairs = pivots.words;
      const float2 pair = unpack_pair<T>(lane & 16 ? (lane & 8 ? pairs[3] : pairs[2])
                                                   : (lane & 8 ? pairs[1] : pairs[0]));
      // The join of two means and their sums of squared deviations (Chan, Golub and LeVeque).
      const float step = (lane & 4 ? pair.y : pair.x) - means_[chunk] + sum * inverse;
      means_[chunk] += step * share;
      deviations_[chunk] += square - sum * inverse * sum + step * (count_ * share) * step;
    }
    count_ += added;
  }

  // Writes this warp's part for each of the tile's filters, and starts afresh. `part` is the entry
  // of the layer's first filter, and the next filter's is `parts` further on.
  __device__ __forceinline__ void flush(const Sums& tile, PartialSums* part, int64_t parts) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int filter = opaque(tile.first_filter) + chunk * Sums::kChunk + threadIdx.x % 32 / 4;
      if (filter < tile.end_filter)
        part[filter * parts] = {count_, means_[chunk], 0, deviations_[chunk]};
    }
    *this = {};
  }

 private:
  static __device__ __forceinline__ typename Sums::Run run_at(const uint32_t* words, int row,
                                                              int chunk) {
    const uint4 run = Sums::run_of(words, row, chunk);
    return {{run.x, run.y, run.z, run.w}};
  }

  // Adds up each value over the eight lanes that hold its filter, and returns the total of value
  // lane / 4. In each round a lane hands over the half that its partner keeps.
  static __device__ __forceinline__ float add_across_rows(float (&values)[kRun]) {
#pragma unroll
    for (int half = kRun / 2; half > 0; half /= 2) {
      const bool upper = threadIdx.x & 4 * half;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float kept = upper ? values[i + half] : values[i];
        values[i] = kept + __shfl_xor_sync(~0u, upper ? values[i] : values[i + half], 4 * half);
      }
    }
    return values[0];
  }

  float count_ = 0, means_[kChunks] = {}, deviations_[kChunks] = {};
};

}  // namespace onnxfuse

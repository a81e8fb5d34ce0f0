// One thread's share of a tile of sums in the tensor cores' layout, and its way to global memory.
//
// The hardware gives a thread two neighbouring columns in every eight. Kernels permute the filters
// of the weight tile (see column_of) so that these columns are runs of 16 bytes of neighbouring
// filters. The results then go from registers to memory in whole sectors, with no staging.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <numeric>

#include "kernels/device/copies.cuh"
#include "kernels/epilogue/general.cuh"

namespace onnxfuse {

// Calls `body` with `index` as a constant, which registers need.
template <int kBegin, int kEnd, class Body>
__device__ __forceinline__ void select(int index, Body body) {
  constexpr int kMiddle = (kBegin + kEnd) / 2;
  if constexpr (kEnd - kBegin == 1)
    body(std::integral_constant<int, kBegin>{});
  else if (index < kMiddle)
    select<kBegin, kMiddle>(index, body);
  else
    select<kMiddle, kEnd>(index, body);
}

// The tile is kTilesM blocks of 16 rows in each warp, by kColumns. With kShuffles, an aligned store
// follows the stage's Shuffle.
template <class T, int kTilesM, int kColumns, bool kShuffles = false> struct Accumulator {
  static constexpr int kRun =
      run_length(sizeof(T), kColumns);     // neighbouring filters held by one thread
  static constexpr int kChunk = 4 * kRun;  // and by a quad
  static constexpr int kChunks = kColumns / kChunk;
  static constexpr int kRows = 2 * kTilesM;  // row i is lane / 4 + 8 * (i % 2) of block i / 2
  using Run = Vector<T, kRun>;
  using Words = uint32_t[kTilesM * kColumns / 2 * sizeof(T) / 4];  // results, in the sums' order

  SumOf<T> sums[kTilesM][kColumns / 2];
  int pixels[kRows];  // the output pixel of each row, or -1
  int first_filter;   // of this thread's first run
  int end_filter;

  // The column of the weight tile that must hold its filter number `filter`.
  static __device__ __forceinline__ int column_of(int filter) {
    return filter % kRun / 2 * (kChunks * 8) + filter / kRun * 2 + filter % 2;
  }

  // The inverse of column_of().
  static __device__ __forceinline__ int filter_in(unsigned column) {
    return column % (kChunks * 8) / 2 * kRun + column / (kChunks * 8) * 2 + column % 2;
  }

  // Where element i of a run lies among all the sums.
  static __device__ __forceinline__ int index_of(int row, int chunk, int i) {
    return row / 2 * (kColumns / 2) + (i / 2 * kChunks + chunk) * 4 + row % 2 * 2 + i % 2;
  }

  __device__ __forceinline__ SumOf<T>& at(int row, int chunk, int i) {
    return sums[row / 2][index_of(row % 2, chunk, i)];
  }

  // Starts a tile of the filters from `begin` up to `end`, from `biases` if that is not null.
  __device__ __forceinline__ void start(int begin, int end, const void* biases,
                                        bool aligned = true) {
    using Biases = Vector<SumOf<T>, kRun>;
    const auto* const bias = static_cast<const SumOf<T>*>(biases);
    first_filter = begin + threadIdx.x % 4 * kRun, end_filter = end;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int filter = first_filter + chunk * kChunk;
      Biases values{};
      if (aligned) {
        if (bias && filter < end) values = Biases::load(bias + filter);
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          if (bias && filter + i < end) values.words[i] = bias[filter + i];
      }
#pragma unroll
      for (int i = 0; i < kRows * kRun; ++i) at(i / kRun, chunk, i % kRun) = values.words[i % kRun];
    }
  }

  // start(), plus a residual that has the output's shape. The pixels must be known.
  __device__ __forceinline__ void start_from_residual(int begin, int end,
                                                      const OutputStage& stage) {
    first_filter = begin + threadIdx.x % 4 * kRun, end_filter = end;
    Run z[kRows][kChunks] = {};
    each_residual(stage,
                  [&](int row, int chunk, const T* from) { z[row][chunk] = Run::load(from); });
    start(begin, end, stage.bias);
#pragma unroll
    for (int run = 0; run < kRows * kChunks; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        at(run / kChunks, run % kChunks, i) += z[run / kChunks][run % kChunks][i];
    }
  }

  // Starts copying a residual that has the output's shape, so that the main loop hides the wait.
  // `slots` is this thread's first of kChunks * kRows runs of shared memory, 32 apart.
  // With kRepeats, the residual may be broadcast along any axis but the channels.
  template <bool kRepeats = false>
  __device__ __forceinline__ void prefetch_residual(const OutputStage& stage, Run* slots) const {
    if constexpr (sizeof(Run) < 16) return;
    CopyBatch<kChunks * kRows> batch;
    if constexpr (sizeof(T) == 1 && !kTuring) {
      // Without a branch for each row, which shows beside a short sum.
#pragma unroll
      for (int run = 0; run < kRows * kChunks; ++run) {
        const int row = run / kChunks, chunk = run % kChunks;
        const T* const from = static_cast<const T*>(stage.residual) + first_filter +
                              int64_t{pixels[row]} * stage.residual_pitch;
        copy_or_clear(slots + (chunk * kRows + row) * 32, from + chunk * kChunk,
                      pixels[row] >= 0 && first_filter + chunk * kChunk < end_filter);
      }
      return __pipeline_commit();
    }
    each_residual<kRepeats>(stage, [&](int row, int chunk, const T* from) {
      batch.start(chunk * kRows + row, {slots + (chunk * kRows + row) * 32, from});
    });
    each_residual(stage, [&](int row, int chunk, const T*) {
      batch.land(chunk * kRows + row, slots + (chunk * kRows + row) * 32);
    });
    __pipeline_commit();
  }

  // store() for an aligned output and a common epilogue, with its residual prefetched.
  template <Repertoire kKnows = knows::kAll>
  __device__ __forceinline__ void store_common(const OutputStage& stage, const Run* prefetched) {
    Words words;
    finish_common<kKnows>(stage, prefetched, words);
    store_words(stage, words);
  }

  // Its two halves.
  template <Repertoire kKnows = knows::kAll>
  __device__ __forceinline__ void finish_common(const OutputStage& stage, const Run* prefetched,
                                                Words& words) {
    auto& values = reinterpret_cast<float (&)[kTilesM * kColumns / 2]>(sums);
    common::activate<T, kKnows>(stage.common, values);
    if (prefetched) {
      __pipeline_wait_prior(0);
#pragma unroll
      for (int run = 0; run < kChunks * kRows; ++run) {
        const Run z = prefetched[run * 32];
#pragma unroll
        for (int i = 0; i < kRun; ++i) at(run % kRows, run / kRows, i) += z[i];
      }
    }
    common::round<T>(stage.common, values, words);
  }

  __device__ __forceinline__ void store_words(const OutputStage& stage, const Words& words) const {
    // Each run lies at its row's address plus its chunk's offset.
    const auto scatter = [&](auto address_of, auto offset_of) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        T* const to = address_of(pixels[row]);
        const int count = pixels[row] < 0 ? 0 : end_filter - first_filter;
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk)
          if (chunk * kChunk < count)
            *reinterpret_cast<uint4*>(to + offset_of(chunk)) = run_of(words, row, chunk);
      }
    };
    if (kShuffles && stage.shuffle.applies) {
      int offsets[kChunks];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        offsets[chunk] = shuffled_offset(stage, opaque(first_filter) + chunk * kChunk);
      scatter([&](int pixel) { return shuffled_pixel<T>(stage, pixel); },
              [&](int chunk) { return offsets[chunk]; });
    } else {
      scatter([&](int pixel) { return output_at<T>(stage, pixel, first_filter); },
              [](int chunk) { return chunk * kChunk; });
    }
  }

  // One run, from words that hold the sums in their own order.
  static __device__ __forceinline__ uint4 run_of(const uint32_t* words, int row, int chunk) {
    const auto word = [&](int i) { return words[index_of(row, chunk, i * kRun / 4) * 4 / kRun]; };
    return {word(0), word(1), word(2), word(3)};
  }

  // Runs the epilogue and stores, kBatch values at a time. The loop stays rolled, because a copy
  // of the activations for each batch would overflow the instruction cache. `prefetched` is null,
  // or what prefetch_residual() was given. An output whose runs are not aligned needs `staging`, a
  // tile in shared memory that receives the results instead.
  template <int kBatch = 32, bool kSnakes = false>
  __device__ __forceinline__ void store(const OutputStage& stage, const Run* prefetched = nullptr,
                                        T (*staging)[kColumns] = nullptr) {
    const bool aligned = !staging;
    constexpr int kWanted = kBatch / (kRows * kRun);
    constexpr int kGroup = kWanted < 1 ? 1 : std::gcd(kWanted, kChunks);  // chunks
    constexpr int kRuns = kGroup * kRows;
    const int groups =
        ceil_div(end_filter - first_filter + int(threadIdx.x % 4) * kRun, kGroup * kChunk);
#pragma unroll 1
    for (int group = 0; group < min(groups, kChunks / kGroup); ++group) {
      float values[kRuns * kRun];
      select<0, kChunks / kGroup>(group, [&](auto index) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const int chunk = index * kGroup + run % kGroup;
#pragma unroll
          for (int i = 0; i < kRun; ++i) values[run * kRun + i] = at(run / kGroup, chunk, i);
        }
      });
      const int base = first_filter + group * kGroup * kChunk;
      const auto offset_of = [](int i) { return i / kRun % kGroup * kChunk + i % kRun; };
      const auto filter_of = [=](int i) { return base + offset_of(i); };
      const auto exists = [&](int run) {
        return pixels[run / kGroup] >= 0 && filter_of(run * kRun) < end_filter;
      };
      finish<kSnakes>(stage, values, base, offset_of, [&] {
        Run z[kRuns];
        if (prefetched) {
          __pipeline_wait_prior(0);
#pragma unroll
          for (int run = 0; run < kRuns; ++run)
            z[run] = prefetched[((group * kGroup + run % kGroup) * kRows + run / kGroup) * 32];
        } else {
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            const int filter = filter_of(run * kRun), count = aligned ? kRun : end_filter - filter;
            z[run] = exists(run) ? load_residual<T, kRun>(stage, pixels[run / kGroup], filter,
                                                          aligned, count)
                                 : Run{};
          }
        }
        combine(stage, values, z);
      });
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int filter = filter_of(run * kRun), lane = threadIdx.x % 32;
        T* to = output_at<T>(stage, pixels[run / kGroup], filter);
        if (kShuffles && stage.shuffle.applies)
          to = shuffled_pixel<T>(stage, pixels[run / kGroup]) + shuffled_offset(stage, filter);
        const Run result = Run::from_floats(values + run * kRun);
        if (staging)
          result.store(staging[run / kGroup * 8 + lane / 4] + filter - first_filter +
                       lane % 4 * kRun);
        else if (exists(run))
          result.store(to);
      }
    }
  }

  // The same for an aligned output, through the common epilogue where that serves.
  template <int kBatch, bool kSnakes, Repertoire kKnows>
  __device__ __forceinline__ void store_aligned(const OutputStage& stage, const Run* prefetched) {
    choose_epilogue<true, kKnows>(
        stage, [&] { store_common<kKnows>(stage, prefetched); },
        [&] { store<kBatch, kSnakes>(stage, prefetched); });
  }

 private:
  // Calls visit(row, chunk, address) for each run of the residual that exists.
  template <bool kRepeats = false, class Visit>
  __device__ __forceinline__ void each_residual(const OutputStage& stage, Visit visit) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int64_t offset = kRepeats ? residual_offset(stage, pixels[row])
                                      : int64_t(pixels[row]) * stage.residual_pitch;
      const T* from = static_cast<const T*>(stage.residual) + offset + first_filter;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        if (pixels[row] >= 0 && first_filter + chunk * kChunk < end_filter)
          visit(row, chunk, from + chunk * kChunk);
    }
  }
};

}  // namespace onnxfuse

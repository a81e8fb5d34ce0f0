// What a tile does with its sums, besides the shared epilogue.
#pragma once

#include "kernels/epilogue/moments.cuh"
#include "kernels/gemm/pipeline/tile.cuh"

namespace onnxfuse::sm80_gemm {

template <class S>
__device__ __forceinline__ void find_pixels(const Params& p, const Place& place, bool scatters,
                                            bool transposed, int (&pixels)[2 * S::kTilesM]) {
  const int first = place.first_row + S::warp_row(), own = S::lane() / 4;
#pragma unroll
  for (int i = 0; i < 2 * S::kTilesM; ++i)
    pixels[i] = first + own + 8 * i < place.end_row ? first + own + 8 * i : -1;
  if (!scatters) return;
#pragma unroll
  for (int base = 0; base < 2 * S::kTilesM; base += 4) {
    const int pixel = place.scattered(p, first + base * 8 + S::lane(), transposed);
#pragma unroll
    for (int i = 0; i < 4 && base + i < 2 * S::kTilesM; ++i)
      pixels[base + i] = __shfl_sync(~0u, pixel, own + 8 * i);
  }
}

// Accumulator::start_from_residual(), where neighbouring pixels may share a row of the residual.
template <class Sums>
__device__ __forceinline__ void start_from_residual(const Params& p, int begin, int end,
                                                    Sums& accumulator) {
  int own[Sums::kRows];
  memcpy(own, accumulator.pixels, sizeof own);
  if (p.residual_repeats.value() > 1) {
#pragma unroll
    for (int& pixel : accumulator.pixels) pixel = pixel < 0 ? -1 : p.residual_repeats.divide(pixel);
  }
  accumulator.start_from_residual(begin, end, p.out);
  memcpy(accumulator.pixels, own, sizeof own);
}

// The first team adds the others' sums to its own, in a fixed order. The stages must be free.
template <class S, class Sums> __device__ __forceinline__ void join_teams(Sums& accumulator) {
  constexpr int kVectors = S::kSums / 4;
  using Sum = SumOf<typename S::Element>;
  auto& sums = reinterpret_cast<Sum(&)[kVectors][4]>(accumulator.sums);
  auto* const slots = reinterpret_cast<Vector<Sum, 4>*>(shared_at(0)) + threadIdx.x;
  if (threadIdx.y > 0) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      slots[((threadIdx.y - 1) * kVectors + i) * S::kThreads] = {sums[i][0], sums[i][1], sums[i][2],
                                                                 sums[i][3]};
  }
  __syncthreads();
  if (threadIdx.y > 0) return;
#pragma unroll 1
  for (int other = 0; other < blockDim.y - 1; ++other) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Vector<Sum, 4> part = slots[(other * kVectors + i) * S::kThreads];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i][j] += part.words[j];
    }
  }
}

// Writes the tile's part of a norm's statistics. The block is one team, whose warps join theirs in
// the stages' memory.
template <class S, class Sums>
__device__ __forceinline__ void write_moments(const Params& p, const Place& place,
                                              const Sums& accumulator,
                                              const typename Sums::Words& words) {
  constexpr int kWarpsM = S::kWarps / S::kWarpsN;
  static_assert(S::kColumns <= S::kThreads);
  RunningMoments<typename S::Element, Sums> moments;
  moments.add(accumulator, words);
  auto* const of_warps = reinterpret_cast<PartialSums*>(shared_at(0));
  __syncthreads();
  moments.flush(accumulator,
                of_warps + (int(S::warp()) / S::kWarpsN * S::kColumns - place.first_filter), 1);
  __syncthreads();
  const int filter = place.first_filter + threadIdx.x;
  if (threadIdx.x >= S::kColumns || filter >= place.end_filter) return;
  PartialSums total = of_warps[threadIdx.x];
#pragma unroll
  for (int i = 1; i < kWarpsM; ++i) {
    const PartialSums part = of_warps[i * S::kColumns + threadIdx.x];
    const float distance = part.pivot - total.pivot;
    total.count += part.count, total.sum += part.count * distance;
    total.squares += part.squares + part.count * distance * distance;
  }
  p.partials[(int64_t{place.run} * p.out.filters + filter) * p.parts + place.part(p)] = total;
}

}  // namespace onnxfuse::sm80_gemm

// Pipelined implicit-GEMM convolution for every GPU: cp.async, or loads through registers, ->
// ldmatrix -> mma.sync.
//
// A block makes one tile. kernels/gemm/pipeline/schedule.hpp has the choices made at launch.
#pragma once

#include <tuple>

#include "kernels/device/launch.cuh"
#include "kernels/gemm/pipeline/mainloop.cuh"

namespace onnxfuse::sm80_gemm {

template <class S>
__device__ __forceinline__ void find_pixels(const Params& p, const Place& place, bool transposed,
                                            int (&pixels)[2 * S::kTilesM]) {
  const int first = place.first_row + S::warp_row(), own = S::lane() / 4;
#pragma unroll
  for (int i = 0; i < 2 * S::kTilesM; ++i)
    pixels[i] = first + own + 8 * i < p.rows ? first + own + 8 * i : -1;
  if (!transposed) return;
#pragma unroll
  for (int base = 0; base < 2 * S::kTilesM; base += 4) {
    const int pixel = place.scattered(p, first + base * 8 + S::lane());
#pragma unroll
    for (int i = 0; i < 4 && base + i < 2 * S::kTilesM; ++i)
      pixels[base + i] = __shfl_sync(~0u, pixel, own + 8 * i);
  }
}

// The first team adds the others' sums to its own, in a fixed order. The stages must be free.
template <class S> __device__ __forceinline__ void join_teams(typename S::Sums& accumulator) {
  constexpr int kVectors = S::kSums / 4;
  auto& sums = reinterpret_cast<float (&)[kVectors][4]>(accumulator.sums);
  float4* const slots = reinterpret_cast<float4*>(shared_at(0)) + threadIdx.x;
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
      const float4 part = slots[(other * kVectors + i) * S::kThreads];
      sums[i][0] += part.x, sums[i][1] += part.y, sums[i][2] += part.z, sums[i][3] += part.w;
    }
  }
}

template <class S, Feed kFeed>
__global__ __launch_bounds__(most_threads(kFeed, S::kSums, kTuring),
                             1) void conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<typename S::Element>) return absent();
  using Sums = typename S::Sums;
  using Feeder = std::tuple_element_t<
      int(kFeed), std::tuple<GatherFeed<S>, HaloFeed<S>, PointwiseFeed<S>, PrologueFeed<S>>>;
  release_next_kernel();
  const bool transposed = kFeed == Feed::kGather && p.transposed, leads = threadIdx.y == 0;
  const Place place(p, S::kColumns, transposed);
  const uint32_t memory = threadIdx.y * p.team_bytes;
  Feeder feed(p, place, memory);
  const Mainloop<S, Feeder> mainloop{p, feed, memory + p.input_ring_bytes};
  wait_for_inputs();
  mainloop.fill();

  Sums accumulator;
  find_pixels<S>(p, place, transposed, accumulator.pixels);
  if constexpr (kFeed == Feed::kHalo) feed.find_padding();
  auto* const residuals = reinterpret_cast<typename Sums::Run*>(shared_at(p.residuals_offset)) +
                          S::warp() * (S::kSums / Sums::kRun * 32) + S::lane();
  const int first_filter = place.first_filter + S::warp_column();
  if (leads && p.residual_read == ResidualRead::kIntoSums)
    accumulator.start_from_residual(first_filter, place.end_filter, p.out);
  else
    accumulator.start(first_filter, place.end_filter, leads ? p.out.bias : nullptr);
  if (leads && p.residual_read == ResidualRead::kEarly)
    accumulator.prefetch_residual(p.out, residuals);

  if constexpr (kFeed != Feed::kPrologue)
    mainloop.multiply(accumulator, Unchanged{});
  else if (p.input_gate)
    mainloop.multiply(accumulator, Gate<S>(p, place));
  else if (p.input_clamp.is_relu())
    mainloop.multiply(accumulator, Affine<S, true>{p.input_clamp});
  else
    mainloop.multiply(accumulator, Affine<S, false>{p.input_clamp});

  const bool late = p.residual_read == ResidualRead::kLate;
  if (late || blockDim.y > 1) __syncthreads();
  if (late && leads) accumulator.prefetch_residual(p.out, residuals);
  if (blockDim.y > 1) join_teams<S>(accumulator);
  if (!leads) return;
  const auto* prefetched = p.residual_read >= ResidualRead::kEarly ? residuals : nullptr;
  if constexpr (has_general_epilogue(kFeed, S::kSums))
    accumulator.template store_aligned<16>(p.out, prefetched);
  else
    accumulator.store_common(p.out, prefetched);
}

template <class T, Feed kFeed, int... kSizes> void add_tile(KernelTable& table) {
  using S = Shape<T, kSizes...>;
  add_variants(table, {kDataTypeOf<T>, kFeed, kSizes..., conv<S, kFeed>});
}

// The sizes are a stage's rows, columns and bytes in a row, then a warp's rows and columns. Tiles
// of 96 and 192 rows fill many a wave that a power of two would not. The build's budget leaves the
// tiles that gain least to float16.
template <class T> void add_window_tiles(KernelTable& table) {
  using enum Feed;
  add_tile<T, kGather, 96, 128, 64, 48, 64>(table);
  add_tile<T, kGather, 128, 64, 64, 32, 64>(table);
  add_tile<T, kGather, 16, 32, 128, 16, 32>(table);
  add_tile<T, kHalo, 192, 64, 64, 48, 64>(table);
  if constexpr (sizeof(T) == 2) {
    add_tile<T, kGather, 64, 64, 128, 32, 32>(table);
    add_tile<T, kHalo, 192, 32, 64, 48, 32>(table);
  }
  if constexpr (std::is_same_v<T, __half>) {
    add_tile<T, kGather, 128, 128, 64, 64, 64>(table);
    add_tile<T, kGather, 64, 128, 128, 32, 64>(table);
    add_tile<T, kGather, 128, 32, 64, 32, 32>(table);
    add_tile<T, kHalo, 256, 64, 64, 64, 64>(table);
    add_tile<T, kHalo, 16, 32, 128, 16, 32>(table);
  }
}

template <class T> void add_pointwise_tiles(KernelTable& table) {
  using enum Feed;
  add_tile<T, kPointwise, 128, 128, 64, 64, 64>(table);
  add_tile<T, kPointwise, 64, 64, 128, 32, 32>(table);
  if constexpr (sizeof(T) == 2) {
    add_tile<T, kPointwise, 128, 32, 64, 32, 32>(table);
    add_tile<T, kPointwise, 16, 32, 128, 16, 32>(table);
    add_tile<T, kPrologue, 96, 64, 64, 48, 64>(table);
    add_tile<T, kPrologue, 16, 32, 128, 16, 32>(table);
  }
  if constexpr (std::is_same_v<T, __half>) {
    add_tile<T, kPointwise, 96, 128, 64, 48, 64>(table);
    add_tile<T, kPointwise, 128, 64, 64, 32, 64>(table);
    add_tile<T, kPointwise, 32, 32, 128, 16, 32>(table);
    add_tile<T, kPrologue, 128, 128, 64, 32, 128>(table);
    add_tile<T, kPrologue, 128, 32, 64, 32, 32>(table);
  }
}

}  // namespace onnxfuse::sm80_gemm

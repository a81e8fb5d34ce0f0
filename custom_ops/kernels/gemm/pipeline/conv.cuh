// Pipelined implicit-GEMM convolution for every GPU: cp.async, or loads through registers, ->
// ldmatrix -> mma.sync.
//
// A block makes one tile. kernels/gemm/pipeline/schedule.hpp has the choices made at launch.
#pragma once

#include <tuple>

#include "kernels/device/launch.cuh"
#include "kernels/gemm/pipeline/mainloop.cuh"
#include "kernels/gemm/pipeline/results.cuh"

namespace onnxfuse::sm80_gemm {

template <class S> __device__ __forceinline__ auto* residual_slots(const Params& p) {
  using Sums = typename S::template Sums<>;
  return reinterpret_cast<typename Sums::Run*>(shared_at(p.residuals_offset)) +
         S::warp() * (S::kSums / Sums::kRun * 32) + S::lane();
}

// An 8-bit shortcut with its own scales is a sum of its own, which becomes the residual.
template <class S> __device__ __forceinline__ void run_shortcut(const Params& p) {
  const Place place(p, opaque(int(blockIdx.x)), S::kRows, S::kColumns, false);
  ShortcutFeed<S> feed(p, place, 0);
  const Mainloop<S, ShortcutFeed<S>> mainloop{p, feed, uint32_t(p.input_ring_bytes),
                                              p.sources[1].steps};
  wait_for_inputs();
  mainloop.fill();
  typename S::template Sums<> tile;
  const int first_filter = place.first_filter + S::warp_column();
  tile.start(first_filter, place.end_filter, nullptr);
  quantized::prefetch_factors(tile, p.side_bytes, first_filter);
  mainloop.multiply(tile, Unchanged{});
  quantized::keep_shortcut(tile, p.side_bytes, quantized::global_factors(tile, p.side_bytes),
                           residual_slots<S>(p));
  __syncthreads();
}

template <class S, Feed kFeed>
__global__ __launch_bounds__(most_threads(kFeed, S::kSums, kTuring),
                             1) void conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<typename S::Element>) return absent();
  using T = typename S::Element;
  constexpr bool kImages = serves_images(kFeed, S::kRows, S::kSums, sizeof(T));
  using Sums = typename S::template Sums<kImages>;
  using Feeder = std::tuple_element_t<
      int(kFeed), std::tuple<GatherFeed<S>, HaloFeed<S>, PointwiseFeed<S>, PrologueFeed<S>>>;
  release_next_kernel();
  constexpr bool kKeeps = keeps_shortcuts(kFeed, S::kWarpColumns, sizeof(T));
  const bool keeps = kKeeps && p.sources[1].steps && p.residual_read == ResidualRead::kEarly;
  if constexpr (kKeeps)
    if (keeps) run_shortcut<S>(p);
  const bool transposed = kFeed == Feed::kGather && p.transposed, leads = threadIdx.y == 0;
  const bool scatters = kFeed == Feed::kHalo ? p.scatters : transposed;
  const Place place(p, blockIdx.x, S::kRows, S::kColumns, transposed);
  const uint32_t memory = threadIdx.y * p.team_bytes;
  Feeder feed(p, place, memory);
  const int steps = keeps ? p.sources[0].steps
                    : !kKeeps && transposed && p.skips_taps
                        ? ceil_div(place.length(p.sources[0]), S::kUnits)
                        : p.steps;
  const Mainloop<S, Feeder> mainloop{p, feed, memory + p.input_ring_bytes, steps};
  wait_for_inputs();
  mainloop.fill();

  Sums accumulator;
  find_pixels<S>(p, place, scatters, transposed, accumulator.pixels);
  if constexpr (kFeed == Feed::kHalo) feed.find_padding();
  auto* const residuals = residual_slots<S>(p);
  const int first_filter = place.first_filter + S::warp_column();
  if constexpr (sizeof(T) == 1) {
    accumulator.start(first_filter, place.end_filter, nullptr);
    quantized::prefetch_factors(accumulator, p.bytes, first_filter);
  } else if (leads && p.residual_read == ResidualRead::kIntoSums) {
    start_from_residual(p, first_filter, place.end_filter, accumulator);
  } else {
    accumulator.start(first_filter, place.end_filter, leads ? p.out.bias : nullptr);
  }
  if (leads && !keeps && p.residual_read == ResidualRead::kEarly)
    accumulator.prefetch_residual(p.out, residuals);

  if constexpr (kFeed != Feed::kPrologue)
    mainloop.multiply(accumulator, Unchanged{});
  else if (p.input_gate)
    mainloop.multiply(accumulator, Gate<S>(p, place));
  else if (sizeof(T) == 2 && p.input_clamp.is_relu())
    mainloop.multiply(accumulator, Affine<S, sizeof(T) == 2>{p.input_clamp});
  else
    mainloop.multiply(accumulator, Affine<S, false>{p.input_clamp});

  // Working these out again spares the products some registers.
  const auto place_again = [&] {
    return Place(p, opaque(int(blockIdx.x)), S::kRows, S::kColumns, transposed);
  };
  if constexpr (kTuring && S::kSums > 96)
    find_pixels<S>(p, place_again(), scatters, transposed, accumulator.pixels);
  const bool late = p.residual_read == ResidualRead::kLate;
  if (late || blockDim.y > 1) __syncthreads();
  if (late && leads) accumulator.prefetch_residual(p.out, residuals);
  if (blockDim.y > 1) join_teams<S>(accumulator);
  if (!leads) return;
  const auto* prefetched = p.residual_read >= ResidualRead::kEarly ? residuals : nullptr;
  if constexpr (sizeof(T) == 1) {
    __pipeline_wait_prior(0);
    quantized::store<false>(accumulator, p.out, p.bytes,
                            quantized::global_factors(accumulator, p.bytes), prefetched);
  } else {
    const auto common = [&] {
      typename Sums::Words words;
      accumulator.finish_common(p.out, prefetched, words);
      accumulator.store_words(p.out, words);
      if constexpr (kImages)
        if (p.partials) write_moments<S>(p, place_again(), accumulator, words);
    };
    if constexpr (has_general_epilogue(kFeed, S::kColumns))
      choose_epilogue<true>(p.out, common,
                            [&] { accumulator.template store<16, kImages>(p.out, prefetched); });
    else
      common();
  }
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
  if constexpr (sizeof(T) == 2) add_tile<T, kHalo, 192, 32, 64, 48, 32>(table);
  if constexpr (std::is_same_v<T, __half>) {
    add_tile<T, kGather, 128, 128, 64, 64, 64>(table);
    add_tile<T, kGather, 64, 128, 128, 32, 64>(table);
    add_tile<T, kGather, 64, 64, 128, 32, 32>(table);
    add_tile<T, kGather, 128, 32, 64, 32, 32>(table);
    add_tile<T, kHalo, 256, 64, 64, 64, 64>(table);
  }
}

template <class T> void add_pointwise_tiles(KernelTable& table) {
  using enum Feed;
  add_tile<T, kPointwise, 64, 64, 128, 32, 32>(table);
  add_tile<T, kPrologue, 96, 64, 64, 48, 64>(table);
  if constexpr (sizeof(T) == 2) {
    add_tile<T, kPointwise, 128, 128, 64, 64, 64>(table);
    add_tile<T, kPointwise, 128, 32, 64, 32, 32>(table);
    add_tile<T, kPointwise, 16, 32, 128, 16, 32>(table);
  }
  if constexpr (std::is_same_v<T, __half>) {
    add_tile<T, kPointwise, 96, 128, 64, 48, 64>(table);
    add_tile<T, kPointwise, 32, 32, 128, 16, 32>(table);
    add_tile<T, kPrologue, 128, 32, 64, 32, 32>(table);
    add_tile<T, kPrologue, 16, 32, 128, 16, 32>(table);
  }
}

}  // namespace onnxfuse::sm80_gemm

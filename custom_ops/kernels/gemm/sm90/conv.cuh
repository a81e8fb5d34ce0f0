// Persistent implicit-GEMM convolution for Hopper: TMA (im2col) -> wgmma -> registers -> memory.
//
// A block is one or two consumer warpgroups, then a warp that loads inputs and one that loads
// weights. kernels/gemm/sm90/schedule.hpp describes the choices that are made at launch.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/epilogue/quantized.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/producers.cuh"

namespace onnxfuse::sm90 {

// The output pixel that one tap of a transposed convolution makes of an input pixel.
__device__ __forceinline__ int scattered(const Params& p, int row, int tap) {
  int pixel = 0, pitch = 1;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    pixel += (p.walked[i].peel(row) * p.stride[i] + p.kernel[i].peel(tap)) * pitch;
    pitch *= p.out.extents[2 - i].value();
  }
  return pixel + row * pitch;
}

// Four sums to another block. Each type keeps to its own registers: a copy between the two kinds
// makes the assembler wait for every product before it starts the next.
template <class Sum>
__device__ __forceinline__ void send(uint32_t to, const Sum* from, uint32_t barrier) {
#define ONNXFUSE_SEND(kind)                                                                        \
  asm volatile(                                                                                    \
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, " \
      "[%5];" ::"r"(to),                                                                           \
      kind(from[0]), kind(from[1]), kind(from[2]), kind(from[3]), "r"(barrier)                     \
      : "memory")
  if constexpr (std::is_same_v<Sum, float>)
    ONNXFUSE_SEND("f");
  else
    ONNXFUSE_SEND("r");
#undef ONNXFUSE_SEND
}

// Warp w of every block in the cluster sends its sums to warp w of block w % split, which adds
// them in a fixed order. Returns whether this warp holds the total.
template <class Sum, int kTilesM, int kCount>
__device__ __forceinline__ bool exchange_sums(const Params& p, const Shared& shared, int rank,
                                              int warp, Sum (&sums)[kTilesM][kCount]) {
  constexpr int kVectors = kTilesM * kCount / 4;
  const int others = (1 << p.split_shift) - 1, owner = warp & others;
  const auto* slots = reinterpret_cast<const Vector<Sum, 4>*>(shared.exchange) +
                      (warp >> p.split_shift) * others * kVectors * 32 + threadIdx.x % 32;
  cute::cluster_wait();
  if (rank != owner) {
    const auto remote = [&](const void* local) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), owner);
    };
    const uint32_t to = remote(slots + (rank - (rank > owner)) * kVectors * 32);
    const uint32_t barrier = remote(shared.exchanged);
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      send(to + i * 512, &sums[i * 4 / kCount][i * 4 % kCount], barrier);
    return false;
  }
  shared.exchanged->wait(0);
#pragma unroll 1
  for (int other = 0; other < others; ++other) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Vector<Sum, 4> part = slots[(other * kVectors + i) * 32];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i * 4 / kCount][i * 4 % kCount + j] += part.words[j];
    }
  }
  return true;
}

template <class T, int kTilesM, int kColumns, bool kPrologue, Repertoire kKnows>
__device__ __forceinline__ void consume(const Params& p, const Shared& shared, const Share& share,
                                        int warp) {
  constexpr int kSums = kTilesM * kColumns / 2;
  // The general epilogue is most of this kernel's compile time, so only float16 has it at its
  // widest.
  constexpr bool kHalf = std::is_same_v<T, __half>;
  constexpr int kBatch = !kHalf || (kTilesM * kColumns == 64 && !kPrologue) ? 16 : 32;
  constexpr bool kBytes = sizeof(T) == 1;
  using Sums = Accumulator<T, kTilesM, kColumns>;
  auto* const slots = p.prefetches_residual
                          ? reinterpret_cast<typename Sums::Run*>(shared.residuals) +
                                warp * (kSums / Sums::kRun * 32) + threadIdx.x % 32
                          : nullptr;
  const int consumer = warp / 4;
  const bool alternates = p.warpgroups == 2 && !p.partners;
  Mainloop<T, kTilesM, kColumns> mainloop{
      {p, shared}, p, share, p.partners ? consumer * kTilesM * 64 : 0};
  int index = share.first_tile;
  if (alternates && consumer == 1) index += p.clusters, mainloop.skip_tile();
  if (!p.constant_weights) wait_for_inputs();
  if (kPrologue && !p.gated) {
    load_affine(p, shared.affine + share.begin * 32, (share.end - share.begin) * 32,
                share.begin * 64, p.group_channels, threadIdx.x, p.warpgroups * 128);
    cutlass::arch::NamedBarrier::sync(p.warpgroups * 128, 0);
  }
  const bool has_leading = kBytes && Sums::kRun == 16 && p.leading_copies;
  const bool keeps_shortcut = has_leading && p.prefetches_residual;
  using Factors = quantized::SharedFactors<Sums>;
  const Factors factors{reinterpret_cast<uint4*>(shared.affine) + warp * Factors::kUnits};
  const Factors side_factors{factors.table + p.warpgroups * 4 * Factors::kUnits};
  int fetched_filter = -1;

#pragma unroll 1
  for (int turn = 0; index < p.tiles; index += p.clusters << alternates, ++turn) {
    const Tile tile(p, index, kColumns);
    Sums accumulator;
    const int end_filter = (tile.group + 1) * p.group_filters;
    accumulator.start(tile.first_filter, end_filter,
                      !kBytes && share.rank == 0 ? p.out.bias : nullptr);
    const int row = tile.first_row + mainloop.row_offset + warp % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2 * kTilesM; ++i)
      accumulator.pixels[i] = pixel_at(p, row + i / 2 * 64 + i % 2 * 8);
    if constexpr (kBytes) {
      if (tile.first_filter != fetched_filter) {
        __syncwarp();
        factors.fetch(p.bytes, fetched_filter = tile.first_filter, end_filter, share.rank == 0);
        if (keeps_shortcut) side_factors.fetch(p.side_bytes, tile.first_filter, end_filter);
        commit_copies(), await_copies<0>();
        factors.settle(p.bytes);
        if (keeps_shortcut) side_factors.settle(p.side_bytes);
        __syncwarp();
      }
      Factors{keeps_shortcut ? side_factors.table : factors.table}.start(accumulator);
    } else if (!kPrologue && kKnows & knows::kRare && p.scatters) {
#pragma unroll
      for (int& pixel : accumulator.pixels) pixel = pixel < 0 ? -1 : scattered(p, pixel, tile.tap);
    }
    if (turn == 0) wait_for_inputs();
    if (slots && !keeps_shortcut && share.rank == (warp & ((1 << p.split_shift) - 1)))
      accumulator.prefetch_residual(p.out, slots);

    if (alternates) mainloop.await_turn(consumer, turn);
    const auto pass_turn = [&] {
      if (alternates) mainloop.pass_turn(consumer);
    };
    if constexpr (kBytes) {
      if (has_leading) mainloop.multiply_leading(accumulator.sums);
      if (keeps_shortcut) {
        quantized::keep_shortcut(accumulator, p.side_bytes, side_factors, slots);
        factors.start(accumulator);
      }
    }
    if constexpr (kPrologue)
      mainloop.template transform_and_multiply<true, kKnows>(accumulator.sums, tile.first_row,
                                                             pass_turn);
    else if (kBytes && turn > 0 && p.resident_products == 4)
      mainloop.template multiply_resident<4>(accumulator.sums, pass_turn);
    else if (kBytes && turn > 0 && p.resident_products == 2)
      mainloop.template multiply_resident<2>(accumulator.sums, pass_turn);
    else
      mainloop.multiply(accumulator.sums, pass_turn);
    if (alternates) mainloop.skip_tile();
    if constexpr (kBytes) await_copies<0>();

    if constexpr (kSums <= 64)
      if (p.split_shift && !exchange_sums(p, shared, share.rank, warp, accumulator.sums)) return;
    if constexpr (kBytes)
      quantized::store<(kColumns > 32), kKnows>(accumulator, p.out, p.bytes, factors, slots);
    else
      accumulator.template store_aligned<kBatch, kHalf && !kPrologue, kKnows>(p.out, slots);
  }
}

template <class T, int kTilesM, int kColumns, bool kPrologue, Repertoire kKnows,
          int kSums = kTilesM * kColumns / 2,
          bool kLight = is_light(sizeof(T), 64 * kTilesM, kColumns, kPrologue)>
__global__ __launch_bounds__(kLight ? 320 : 384,
                             kLight ? 2 : 1) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared(memory, p);
  const Share share(p);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), consumer_warps = 4 * p.warpgroups;
  release_next_kernel();

  start_barriers(shared, p, warp);
  __syncthreads();
  if (p.split_shift) {
    if (threadIdx.x == 0) {
      const int others = (1 << p.split_shift) - 1;
      const int owned = (consumer_warps + others - share.rank) >> p.split_shift;
      shared.exchanged->arrive_and_expect_tx(owned * others * kSums * 32 * sizeof(float));
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();  // exchange_sums() waits for it
  }

  if (warp >= consumer_warps) {
    if constexpr (kSums > 64) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp > consumer_warps + 1 || !cute::elect_one_sync()) return;
    if (warp == consumer_warps)
      produce_inputs<kPrologue, sizeof(T) == 1>(p, shared, share, [](auto&&...) {});
    else
      produce_weights<sizeof(T) == 1>(p, shared, share, kColumns, run_length(sizeof(T), kColumns),
                                      [](RingPosition&) {});
  } else {
    if constexpr (kSums > 64) cutlass::arch::warpgroup_reg_alloc<232>();
    consume<T, kTilesM, kColumns, kPrologue, kKnows>(p, shared, share, warp);
  }
}

template <class T, int kRows, int kColumns, bool kPrologue = false>
void add_tile(KernelTable& table) {
  const auto versions = [](Repertoire needed) {
    // A layer with a prologue seldom has a curve, and in bytes any curve is rare.
    constexpr Repertoire kCurves =
        knows::kResidual | (kPrologue || sizeof(T) == 1 ? 0 : knows::kCurves);
    constexpr bool kHasLean = std::is_same_v<T, __half> || sizeof(T) == 1;
    return leanest<kHasLean, knows::kResidual, kCurves>(needed, [](auto known) {
      return conv<T, kRows / 64, kColumns, kPrologue, decltype(known)::value>;
    });
  };
  add_variants(table, {kDataTypeOf<T>, kRows, kColumns, kPrologue, versions});
}

template <class T> void add_tiles(KernelTable& table) {
  add_tile<T, 64, 32>(table);
  add_tile<T, 64, 64>(table);
  add_tile<T, 64, 128>(table);
  add_tile<T, 64, 256>(table);
  add_tile<T, 128, 32>(table);
  add_tile<T, 128, 64>(table);
  add_tile<T, 128, 128>(table);
  // These fill many a round that a power of two would not. The build's budget leaves them to
  // float16.
  if constexpr (std::is_same_v<T, __half>) {
    add_tile<T, 64, 96>(table);
    add_tile<T, 64, 192>(table);
    add_tile<T, 128, 96>(table);
    add_tile<T, 64, 96, true>(table);
    add_tile<T, 64, 192, true>(table);
  }
  if constexpr (sizeof(T) == 2) {
    add_tile<T, 64, 32, true>(table);
    add_tile<T, 64, 64, true>(table);
    add_tile<T, 64, 128, true>(table);
  }
}

}  // namespace onnxfuse::sm90

// A chain of dense convolutions on Hopper. kernels/chain/layers.hpp names its parts.
//
// The head is the implicit GEMM's own main loop, and the other layers go on through its two rings.
// Each consumer warpgroup has 64 rows of a tile, and all read the same weights.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/chain/rows.cuh"
#include "kernels/chain/sm90/params.hpp"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/producers.cuh"

namespace onnxfuse::sm90_chain {

using chain::kPiece, chain::kPieceBytes, chain::kProducts;
using sm90::Share, sm90::Shared;

// The products of the body and the tail, for Rows::run_body_and_tail().
template <class T, int kLast> struct Engine {
  static constexpr uint64_t kLayout = tile_descriptor(kPieceBytes<T>);
  static constexpr int kBlockBytes = 64 * kPieceBytes<T>;  // a warpgroup's rows of a piece
  using PieceSums = SumOf<T>[1][kPiece / 2];
  using TailSums = SumOf<T>[1][kLast / 2];

  const chain::Layers& p;
  sm90::Consumer& ring;
  const int warpgroup;

  // The head's result, piece by piece.
  __device__ __forceinline__ char* made(int piece) const {
    return reinterpret_cast<char*>(ring.shared.exchange) +
           (warpgroup * p.head.pieces + piece) * kBlockBytes;
  }

  __device__ __forceinline__ void start(PieceSums& sums, TailSums& tail,
                                        chain::Operands<T>& operands) {
    pin_registers(sums), pin_registers(tail), pin_registers(operands);
  }

  __device__ __forceinline__ void finish(PieceSums& sums, TailSums& tail,
                                         chain::Operands<T>& operands) {
    ring.drain(sums), pin_registers(tail), pin_registers(operands);
  }

  __device__ __forceinline__ void multiply_operands(TailSums& tail,
                                                    const chain::Operands<T>& operands) {
    step([&](int k, uint32_t b) {
      Wgmma<T, kLast>::from_registers(tail[0], operands[k], kLayout | b);
    });
  }

  __device__ __forceinline__ void multiply_shortcut(PieceSums& sums) {
    multiply_held(sums, 0, p.shortcut_pieces);
  }

  __device__ __forceinline__ void multiply_body(PieceSums& sums) {
    multiply_held(sums, sizeof(T) == 1 ? p.shortcut_pieces : 0, p.held_pieces);
    const int first_made = unsigned(p.head.first_read) / kPiece;
    uint32_t a = shared_address(made(first_made)) / 16;
#pragma unroll 1
    for (int piece = first_made; piece * kPiece < p.head.end_read; ++piece, a += kBlockBytes / 16)
      multiply<kPiece>(sums, a);
  }

  __device__ __forceinline__ void await_held() const {
    RingPosition at = ring.input;
#pragma unroll 1
    for (int piece = 0; piece < p.held_pieces; ++piece, at.advance(ring.rings.input_stages))
      ring.shared.input_full[at.stage].wait(at.phase);
  }

  // It also lets the body's stages go.
  __device__ __forceinline__ void multiply_far_tail(TailSums& tail) {
#pragma unroll 1
    for (int piece = 0; piece < p.held_pieces; ++piece) {
      ring.release(ring.shared.input_empty + ring.input.stage);
      ring.input.advance(ring.rings.input_stages);
    }
    if (!p.far_tail_pieces) return;
    pin_registers(tail);
#pragma unroll 1
    for (int piece = 0; piece < p.far_tail_pieces; ++piece) {
      ring.await_input();
      multiply<kLast>(tail, rows_in(ring.input.stage));
      ring.release(ring.held_input);
      ring.next_input();
    }
    ring.drain(tail);
  }

 private:
  // In units of 16 bytes, as descriptors count.
  __device__ __forceinline__ uint32_t rows_in(int stage) const {
    return shared_address(ring.shared.inputs + warpgroup * kBlockBytes) / 16 +
           stage * (ring.rings.input_stage_bytes >> 4);
  }

  __device__ __forceinline__ void multiply_held(PieceSums& sums, int begin, int end) {
    const int stages = ring.rings.input_stages, first = ring.input.stage;
#pragma unroll 1
    for (int stage = first + begin; stage < first + end; ++stage)
      multiply<kPiece>(sums, rows_in(stage < stages ? stage : stage - stages));
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply(SumOf<T> (&sums)[1][kWidth / 2], uint32_t a) {
    step([&](int k, uint32_t b) {
      Wgmma<T, kWidth>::from_shared(sums[0], kLayout | (a + 2 * k), kLayout | b);
    });
  }

  // Consumer::step() in fewer instructions. Other warpgroups fill the tensor cores' gaps here.
  template <class Issue> __device__ __forceinline__ void step(Issue issue) {
    const uint32_t b = ring.weights_at(ring.weight.stage);
    ring.await_weights();
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kProducts<T>; ++k) issue(k, b + 2 * k);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    ring.release(std::exchange(ring.held_weight, ring.shared.weight_empty + ring.weight.stage));
    ring.weight.advance(ring.rings.weight_stages);
  }
};

// A head whose weights stay in shared memory waits for them once, and then needs no barriers.
__device__ __forceinline__ void await_resident(const sm90::Params& p, const Shared& shared) {
#pragma unroll 1
  for (int step = 0; p.resident_products && step < p.copies * p.steps_per_copy; ++step)
    shared.weight_full[step].wait(0);
}

template <class Mainloop>
__device__ __forceinline__ void multiply_head(Mainloop& mainloop, typename Mainloop::Sums& sums) {
  const sm90::Params& p = mainloop.p;
  if (p.resident_products == 4)
    mainloop.template multiply_resident<4>(sums, [] {});
  else if (p.resident_products == 2)
    mainloop.template multiply_resident<2>(sums, [] {});
  else
    return mainloop.multiply(sums, [] {});
  mainloop.weight.stage = p.copies * p.steps_per_copy;
}

template <class T, int kFirst, int kLast, Repertoire kKnows>
__device__ __forceinline__ void consume(const Params& params, const Shared& shared,
                                        const Share& share, int warp) {
  using Rows = chain::Rows<T, kKnows>;
  const sm90::Params& walk = params.head;
  const chain::Layers& p = params.layers;
  const int warpgroup = warp / 4, lane = threadIdx.x % 32;
  sm90::Mainloop<T, 1, kFirst> mainloop{{walk, shared}, walk, share, warpgroup * 64};
  Engine<T, kLast> engine{p, mainloop, warpgroup};
  Rows rows(p, walk.affine_offset, walk.residuals_offset, warp);
  const auto synchronize = [&] { cutlass::arch::NamedBarrier::sync(128, 1 + warpgroup); };

  if (!p.constant_weights) wait_for_inputs();
  rows.fetch_factors(warp, 4 * walk.warpgroups);
  commit_copies(), await_copies<0>();
  rows.settle_factors(warp, 4 * walk.warpgroups);
  cutlass::arch::NamedBarrier::sync(128 * walk.warpgroups, 0);
  await_resident(walk, shared);
  wait_for_inputs();

#pragma unroll 1
  for (int index = share.first_tile; index < walk.tiles; index += walk.clusters) {
    const int row = walk.row_origin + index * walk.row_step + warp * 16 + lane / 4;
    rows.pixels[0] = pixel_at(walk, row), rows.pixels[1] = pixel_at(walk, row + 8);
    rows.request_first();
    if (p.head.pieces) {
      Accumulator<T, 1, kFirst> head;
      rows.start(head, p.head);
      multiply_head(mainloop, head.sums);
      synchronize();  // after the last tile's products on the same memory
      rows.finish_head(head, [&](int piece) {
        return engine.made(piece) + warp % 4 * chain::kWarpRows * kPieceBytes<T>;
      });
      cutlass::arch::fence_view_async_shared();
      synchronize();
    }
    engine.await_held();
    rows.template run_body_and_tail<kLast>(engine);
  }
}

// Fills a stage with each piece, from a tile's first position on.
template <class T>
__device__ __forceinline__ void load_far(const Far& far, const sm90::Params& p,
                                         const Shared& shared, RingPosition& ring,
                                         const int (&position)[3], int sample) {
#pragma unroll 1
  for (int piece = 0; piece < far.pieces; ++piece, ring.advance(p.input_stages)) {
    shared.input_empty[ring.stage].wait(ring.phase);
    shared.input_full[ring.stage].arrive_and_expect_tx(p.tile_rows * kPieceBytes<T>);
    cute::SM90_TMA_LOAD_IM2COL_4D::copy(&far.input, word_of(shared.input_full[ring.stage]),
                                        shared.inputs + ring.stage * p.input_stage_bytes,
                                        piece * kPiece, position[0] * far.strides[0],
                                        position[1] * far.strides[1], sample, 0, 0);
  }
}

template <class T>
__device__ __forceinline__ void produce_inputs(const Params& p, const Shared& shared,
                                               const Share& share) {
  sm90::produce_inputs<false, false>(p.head, shared, share,
                                     [&](RingPosition& ring, const int (&position)[3], int sample) {
                                       const auto load = [&](const Far& far) {
                                         load_far<T>(far, p.head, shared, ring, position, sample);
                                       };
                                       load(p.body_far[0]), load(p.body_far[1]), load(p.tail_far);
                                     });
}

// In the order of Rows::run_body_and_tail().
template <class T, int kFirst, int kLast>
__device__ __forceinline__ void produce_weights(const Params& params, const Shared& shared,
                                                const Share& share) {
  constexpr int kRun = chain::Piece<T>::kRun;
  const chain::Layers& p = params.layers;
  if (!p.constant_weights) wait_for_inputs();
  for (const sm90::Prefetch& range : params.prefetches) prefetch_share(range);
  sm90::produce_weights<false>(params.head, shared, share, kFirst, kRun, [&](RingPosition& ring) {
    const auto load = [&](const CUtensorMap& map, int columns, int begin, int end, int piece) {
#pragma unroll 1
      for (int channel = begin; channel < end; channel += kPiece)
        load_weights(params.head, shared, ring, map, columns * kPieceBytes<T>, channel,
                     piece * (kPiece / kRun), 0);
    };
#pragma unroll 1
    for (int piece = 0; piece < p.body.pieces; ++piece) {
      for (const Far& far : params.body_far)
        load(far.weights, kPiece, 0, far.pieces * kPiece, piece);
      load(params.body_weights, kPiece, -(p.head.first_read % kPiece),
           p.head.end_read - p.head.first_read, piece);
      const int channel = piece * kPiece - p.body.first_read;
      if (p.body.passes_on(piece)) load(params.tail_weights, kLast, channel, channel + 1, 0);
    }
    load(params.tail_far.weights, kLast, 0, params.tail_far.pieces * kPiece, 0);
  });
}

template <class T, int kFirst, int kLast, Repertoire kKnows,
          int kWarpgroups = most_warpgroups(kFirst, kLast)>
__global__ __launch_bounds__(128 * (kWarpgroups + 1),
                             1) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared(memory, p.head);
  const Share share(p.head);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), consumer_warps = 4 * p.head.warpgroups;
  release_next_kernel();
  start_barriers(shared, p.head, warp);
  __syncthreads();

  if (warp >= consumer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<(kWarpgroups > 2 ? 32 : 40)>();
    if (warp > consumer_warps + 1 || !cute::elect_one_sync()) return;
    if (warp == consumer_warps)
      produce_inputs<T>(p, shared, share);
    else
      produce_weights<T, kFirst, kLast>(p, shared, share);
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kWarpgroups == 4 ? 112 : kWarpgroups == 3 ? 160 : 232)>();
    consume<T, kFirst, kLast, kKnows>(p, shared, share, warp);
  }
}

template <class T, int kFirst, int kLast> auto version_for(Repertoire needed) -> void (*)(Params) {
  using namespace knows;
  const auto version = [](auto known) { return conv<T, kFirst, kLast, decltype(known)::value>; };
  if constexpr (sizeof(T) == 1)
    return leanest<true, kResidual>(needed, version);
  else
    return leanest<std::is_same_v<T, __half>, kResidual | kLeaky, kResidual | kSilu>(needed,
                                                                                     version);
}

template <class T> void add_tiles(KernelTable& table) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (add_variants(table, {kDataTypeOf<T>, kWidths[kIndex].head, kWidths[kIndex].tail,
                          version_for<T, kWidths[kIndex].head, kWidths[kIndex].tail>}),
     ...);
  }(std::make_index_sequence<std::size(kWidths)>{});
}

}  // namespace onnxfuse::sm90_chain

// See growth.hpp. The two layers are two implicit GEMMs side by side, each with its own rings and
// warps. The tail starts on the channels that were there before, and ends on the head's.
#include "kernels/chain/sm90/conv.cuh"
#include "kernels/chain/sm90/growth.hpp"

namespace onnxfuse::sm90_chain::growth {
namespace {

// The ring of one stage through which a pair's head hands its result to its tail.
__device__ __forceinline__ Shared handover(const Shared& head, Shared tail, int pair) {
  tail.inputs = reinterpret_cast<char*>(tail.exchange);
  tail.input_full = tail.turn + pair, tail.input_empty = head.turn + pair;
  return tail;
}

// Calls `run(tile, turn)` for each of the block's tiles, with the sums started.
template <class Sums, class Run>
__device__ __forceinline__ void each_tile(const sm90::Params& p, const Share& share, int warp,
                                          Run run) {
#pragma unroll 1
  for (int index = share.first_tile, turn = 0; index < p.tiles; index += p.clusters, ++turn) {
    Sums tile;
    tile.start(0, p.out.filters, p.out.bias);
    const int row = p.row_origin + index * p.row_step + warp * 16 + threadIdx.x % 32 / 4;
    tile.pixels[0] = pixel_at(p, row), tile.pixels[1] = pixel_at(p, row + 8);
    if (turn == 0) wait_for_inputs();
    run(tile, turn);
  }
}

template <class T, int kColumns, Repertoire kKnows>
__device__ __forceinline__ void run_head(const sm90::Params& p, const Shared& shared,
                                         const Shared& made, int warp) {
  using Sums = Accumulator<T, 1, kColumns>;
  const Share share(p);
  sm90::Mainloop<T, 1, kColumns> mainloop{{p, shared}, p, share, warp / 4 * 64};
  await_resident(p, shared);
  each_tile<Sums>(p, share, warp, [&](Sums& tile, int turn) {
    multiply_head(mainloop, tile.sums);
    typename Sums::Words words;
    tile.template finish_common<kKnows>(p.out, nullptr, words);
    made.input_empty->wait(~turn & 1);
#pragma unroll
    for (int i = 0; i < chain::Rows<T>::kRuns; ++i)
      *chain::Rows<T>::place_in(made.inputs + warp * chain::kWarpRows * kPieceBytes<T>, i) =
          i / 2 < Sums::kChunks ? Sums::run_of(words, i % 2, i / 2) : uint4{};
    __syncwarp();
    sm90::Consumer::release(made.input_full);
    tile.store_words(p.out, words);
  });
}

template <class T, int kColumns, Repertoire kKnows>
__device__ __forceinline__ void run_tail(const Params& params, const Shared& shared,
                                         const Shared& made, int warp) {
  using Sums = Accumulator<T, 1, kColumns>;
  using Mainloop = sm90::Mainloop<T, 1, kColumns>;
  const sm90::Params& p = params.tail;
  const int pieces = params.far.pieces, threads = 128 * p.warpgroups;
  const auto load = [&](int first_piece, int end_piece, int first_channel, int end_channel) {
    sm90::load_affine(p, shared.affine + first_piece * 32, (end_piece - first_piece) * 32,
                      first_channel, end_channel, warp * 32 + threadIdx.x % 32, threads);
  };
  load(0, pieces, 0, params.far_channels);
  load(pieces, pieces + 1, params.far_channels, p.group_channels);
  cutlass::arch::NamedBarrier::sync(threads, 0);

  Share far(p), near(p);
  far.end = near.begin = pieces, near.end = pieces + 1;
  Mainloop mainloop{{p, shared}, p, far, warp / 4 * 64};
  each_tile<Sums>(p, far, warp, [&](Sums& tile, int turn) {
    if (pieces) mainloop.template transform_and_multiply<false, kKnows>(tile.sums, 0, [] {});
    Mainloop last{{p, made, {0, turn & 1}, mainloop.weight}, p, near, mainloop.row_offset};
    last.template transform_and_multiply<false, kKnows>(tile.sums, 0, [] {});
    mainloop.weight = last.weight;
    tile.template store_common<kKnows>(p.out, nullptr);
  });
}

template <class T, int kFirst, int kLast, Repertoire kKnows, int kPairs = most_pairs(kLast)>
__global__ __launch_bounds__(128 * (2 * kPairs + 1),
                             1) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared head(memory, p.head), tail(memory + p.tail_offset, p.tail);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warps = 4 * p.head.warpgroups;
  release_next_kernel();
  start_barriers(head, p.head, warp), start_barriers(tail, p.tail, warp);
  __syncthreads();
  if (!p.head.constant_weights) wait_for_inputs();

  if (warp < warps) {
    cutlass::arch::warpgroup_reg_dealloc<(kPairs == 2 ? 64 : 96)>();
    run_head<T, kFirst, kKnows>(p.head, head, handover(head, tail, warp / 4), warp);
  } else if (warp < 2 * warps) {
    cutlass::arch::warpgroup_reg_alloc<(kPairs == 2 ? 152 : 248)>();
    run_tail<T, kLast, kKnows>(p, tail, handover(head, tail, (warp - warps) / 4), warp - warps);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (!cute::elect_one_sync()) return;
    constexpr int kRun = chain::Piece<T>::kRun;
    const Share of_head(p.head), of_tail(p.tail);
    if (warp % 4 == 0)
      sm90::produce_inputs<false, false>(p.head, head, of_head, [](auto&&...) {});
    else if (warp % 4 == 1)
      sm90::produce_weights<false>(p.head, head, of_head, kFirst, kRun, [](RingPosition&) {});
    else if (warp % 4 == 2)
      sm90::produce_inputs<false, false>(
          p.tail, tail, of_tail, [&](RingPosition& ring, const int (&position)[3], int sample) {
            load_far<T>(p.far, p.tail, tail, ring, position, sample);
          });
    else
      sm90::produce_weights<false>(p.tail, tail, of_tail, kLast, kRun, [&](RingPosition& ring) {
#pragma unroll 1
        for (int piece = 0; piece <= p.far.pieces; ++piece) {
          const bool far = piece < p.far.pieces;
          load_weights(p.tail, tail, ring, far ? p.far.weights : p.near_weights,
                       kLast * kPieceBytes<T>, far * piece * kPiece, 0, 0);
        }
      });
  }
}

template <class T, size_t kIndex> void add_tile(KernelTable& table) {
  static constexpr chain::Widths kOwn = kWidths[kIndex];
  const auto versions = [](Repertoire needed) {
    return leanest<std::is_same_v<T, __half>, knows::kClamps>(
        needed, [](auto known) { return conv<T, kOwn.head, kOwn.tail, decltype(known)::value>; });
  };
  add_variants(table, {kDataTypeOf<T>, kOwn.head, kOwn.tail, versions});
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_tile<__half, 0>(table), add_tile<__half, 1>(table);
  add_tile<__nv_bfloat16, 0>(table), add_tile<__nv_bfloat16, 1>(table);
}

}  // namespace onnxfuse::sm90_chain::growth

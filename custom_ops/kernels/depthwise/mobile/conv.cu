#include "kernels/depthwise/mobile/chunk.cuh"
#include "kernels/depthwise/mobile/projection.cuh"
#include "kernels/device/launch.cuh"

namespace onnxfuse::mobile {
namespace {

template <class T, int kSize, int kStride, int kRows, Repertoire kKnows>
__global__ __launch_bounds__(32 * warps_per_sm(kSize, kStride, kRows, kHasClusters),
                             1) void block(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T> || (kTuring && needs_async_copy(kStride, kRows))) return absent();
  if constexpr (!kHasVersion<kKnows>) return absent();
  using Chunk = Chunk<T, kSize, kStride, kRows, kKnows>;
  // A tall tile has no registers to keep the projection's pixels during the chunks.
  constexpr bool kPreparesEarly = kRows == 1;
  constexpr bool kMaySplit = may_split(kSize, kStride, kRows);
  extern __shared__ __align__(128) char memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool splits = kHasClusters && kMaySplit && p.split.value() > 1;
  int first_tile = blockIdx.x;
  const int rank = kMaySplit ? p.split.peel(first_tile) : 0, first_channel = rank * p.slice;
  const int channels = min(p.slice, p.channels - first_channel);
  const Inbox inbox(memory + p.counter_offset);
  const auto fetch = [&](int tile, int stage, bool waits) {
    fetch_input<kSize, kStride, kRows>(p, Origin(p.strips, tile, kRows),
                                       p.products ? 0 : first_channel, memory + stage, waits);
  };

  release_next_kernel();
  if (splits && threadIdx.x == 0) inbox.create(blockDim.x / 32);
  if (!p.constant_weights) wait_for_inputs();
  if (p.products)
    fetch_matrix(p.expand, memory, p.slice, {0, first_channel}, {p.input_channels, p.channels},
                 [](int row) { return row; });
  fetch_projection<T>(p, memory, first_channel);
  fetch_vectors<T, kSize, kStride>(p, memory, first_channel);
  fetch(first_tile, 0, true);
  wait_for_inputs();

  const int other_stage = (p.stages - 1) * p.stage_bytes;
  int stage = 0;
#pragma unroll 1
  for (int tile = first_tile; tile < p.strips.tiles;
       tile += p.tile_step, stage = other_stage - stage) {
    const int next = tile + p.tile_step;
    const Origin origin(p.strips, tile, kRows);
    const typename Chunk::Inside inside(p.strips, origin);
    Projection<T, kRows, kKnows> projection(p, memory, origin.y, ceil_div(channels, kChunk), warp,
                                            rank);
    if constexpr (kPreparesEarly) projection.prepare(origin, splits);
    // Past this barrier the last tile's projection has read its operands.
    finish_copies();
    if (next < p.strips.tiles && p.stages > 1) fetch(next, other_stage - stage, false);
#pragma unroll 1
    for (int first = warp * kChunk; first < channels; first += blockDim.x / 32 * kChunk)
      Chunk(p, memory, memory + stage, first).run(inside, (channels - first) / 8);
    if (splits) inbox.open();
    if constexpr (!kPreparesEarly) projection.prepare(origin, splits);
    __syncthreads();
    if (next < p.strips.tiles && p.stages == 1) fetch(next, 0, false);
    if (splits)
      projection.run_in_cluster(inbox);
    else
      projection.run_alone();
  }
}

template <class T, int kSize, int kStride, int kRows> Instance instance() {
  return {kDataTypeOf<T>, kSize, kStride, kRows, [](Repertoire needed) {
            return leanest<std::is_same_v<T, __half>, knows::kResidual>(needed, [](auto known) {
              return block<T, kSize, kStride, kRows, decltype(known)::value>;
            });
          }};
}

}  // namespace

std::span<const Instance> instances() {
  static const Instance all[] = {
      instance<__half, 3, 1, 7>(),       instance<__half, 3, 1, 4>(),
      instance<__half, 3, 1, 2>(),       instance<__half, 3, 1, 1>(),
      instance<__half, 3, 2, 4>(),       instance<__half, 3, 2, 2>(),
      instance<__half, 3, 2, 1>(),       instance<__half, 5, 1, 4>(),
      instance<__half, 5, 1, 1>(),       instance<__half, 5, 2, 2>(),
      instance<__half, 5, 2, 1>(),       instance<__nv_bfloat16, 3, 1, 2>(),
      instance<__nv_bfloat16, 3, 2, 1>()};
  return all;
}

}  // namespace onnxfuse::mobile

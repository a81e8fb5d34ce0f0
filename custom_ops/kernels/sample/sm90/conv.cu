#include "kernels/sample/sm90/gate.cuh"
#include "kernels/sample/sm90/planes.cuh"
#include "kernels/sample/sm90/projection.cuh"

namespace onnxfuse::sm90_sample {
namespace {

// The cluster meets twice: when its blocks are done with their inputs, and with their planes.
template <class T, int kSize, int kStride, int kRows, Repertoire kKnows,
          int kWarps = 4 * warpgroups_of(kStride, kRows)>
__global__ __launch_bounds__(32 * kWarps, 1) void block(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Share share(p, memory);
  Header& header = share.header();
  const Inbox hidden(&header.hidden_inbox), sums(&header.sums_inbox);
  release_next_kernel();
  if (share.warp == 1 && cute::elect_one_sync())
    cute::prefetch_tma_descriptor(&p.input), cute::prefetch_tma_descriptor(&p.expand_weights);
  Barrier* const first = &barrier_at(header.input_full);
  start_barriers(first, &barrier_at(header.weights_full[kWarps / 4 - 1]), share.warp,
                 [&](Barrier* barrier) {
                   if (barrier == &barrier_at(header.expanded)) return 4 * share.groups;
                   return barrier == &barrier_at(header.sums_inbox) ? kWarps : 1;
                 });
  if (share.warp == 0) share.at<uint32_t>(0)[share.lane] = 0;
  __syncthreads();
  if (share.warp == kWarps - 1 && cute::elect_one_sync()) fetch_expansion<kSize * kSize>(p, share);
  if (!p.filter.constant_weights) wait_for_inputs();
  if (share.warp == kWarps - 2 && cute::elect_one_sync()) {
    hidden.expect(p.split.value() * p.gate.depth * sizeof(float));
    cute::prefetch_tma_descriptor(&p.project_weights);
    for (const sm90::Prefetch& range : p.prefetches) sm90::prefetch_share(range);
  }
  __syncwarp();
  const Planes<T, kSize, kStride, kRows, kKnows> planes(p, share);
  wait_for_inputs();

  if (share.has_channels()) {
    planes.expand();
    if (share.lane == 0) barrier_at(header.expanded).arrive();
  }
  hidden.open();
  if (share.warp == kWarps - 1 && cute::elect_one_sync()) fetch_projection(p, share);
  __syncwarp();
  if (share.has_channels()) planes.filter();
  if (has_gate<kKnows>(p))
    Gate<T>(p, share).run(hidden);
  else
    hidden.await_open();
  __syncthreads();

  Projection<T, most_products(kStride, kRows), kKnows> projection(p, share);
  projection.multiply();
  sums.open();
  projection.add_up(sums);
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
      instance<__half, 3, 1, 4>(),        instance<__half, 3, 1, 7>(),
      instance<__half, 3, 1, 8>(),        instance<__half, 3, 2, 4>(),
      instance<__half, 5, 1, 4>(),        instance<__half, 5, 1, 7>(),
      instance<__half, 5, 1, 8>(),        instance<__half, 5, 2, 4>(),
      instance<__nv_bfloat16, 3, 1, 4>(), instance<__nv_bfloat16, 3, 1, 8>(),
      instance<__nv_bfloat16, 5, 1, 4>(), instance<__nv_bfloat16, 5, 1, 8>()};
  return all;
}

}  // namespace onnxfuse::sm90_sample

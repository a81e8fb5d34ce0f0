#include <cutlass/arch/reg_reconfig.h>

#include "kernels/depthwise/band_tile.cuh"
#include "kernels/depthwise/sm90/band.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/sm90/primitives.cuh"

namespace onnxfuse::sm90_band {
namespace {

// What follows all the teams' stages in shared memory, once for each.
struct alignas(16) Control {
  float4 bias[kChannels / 2];  // a pair's first sums
  Barrier full[kStages], done[kStages];
};
static_assert(sizeof(Control) == kControlBytes);

struct Team {
  char* stages;
  Control* control;
  int first_channel, begin, end;

  __device__ __forceinline__ Team(const Params& p, char* memory, int index, int teams) {
    stages = memory + index * kStages * p.stage_bytes;
    control = reinterpret_cast<Control*>(memory + teams * kStages * p.stage_bytes) + index;
    int run = blockIdx.x * teams + index;
    first_channel = p.slabs.peel(run) * kChannels;
    begin = run * p.team_steps, end = min(begin + p.team_steps, p.steps);
  }
};

template <class T, int kHeight, int kSpans>
__device__ __forceinline__ void compute(const Params& p, const Team& team, int warp) {
  const int lane = threadIdx.x % 32, first_channel = team.first_channel + warp * 8;
  if (first_channel >= p.channels) return;
  if (!p.constant_weights) wait_for_inputs();
  uint32_t bands[4][kHeight][kSpans];
  load_bands(p.weights, p.filter_width, first_channel, bands);
  float4* const bias = team.control->bias + warp * 4;
  load_bias(p, first_channel, bias);
  wait_for_inputs();

  const Place place(p, lane);
  float sums[kHeight][16] = {};
  RingPosition ring;
#pragma unroll 1
  for (Cursor<kHeight> now{team.begin}; now.step < team.end; now.advance(p)) {
    char* const stage = team.stages + ring.stage * p.stage_bytes;
    team.control->full[ring.stage].wait(ring.phase);
    add_step<T>(p, now, place, stage + kStagingBytes, bands, bias, first_channel, sums, stage);
    cute::tma_store_fence();
    __syncwarp();
    if (lane == 0) team.control->done[ring.stage].arrive();
    ring.advance(kStages);
  }
}

// A stage is loaded again only when its results have left, so `full` also frees its staging buffer.
template <int kHeight> __device__ __forceinline__ void move(const Params& p, const Team& team) {
  cute::prefetch_tma_descriptor(&p.input_map), cute::prefetch_tma_descriptor(&p.output_map);
  Cursor<kHeight> now{team.begin}, ahead = now;
  const auto fetch = [&](int stage) {
    if (ahead.step >= team.end) return;
    const int3 at = ahead.origin(p);
    Barrier& full = team.control->full[stage];
    full.arrive_and_expect_tx(p.copy_bytes);
    cute::SM90_TMA_LOAD_4D::copy(&p.input_map, word_of(full), kEvictNormal,
                                 team.stages + stage * p.stage_bytes + kStagingBytes,
                                 team.first_channel, at.x - p.pad_left,
                                 at.y + kHeight - 1 - p.pad_top, at.z);
    ahead.advance(p);
  };
  wait_for_inputs();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) fetch(stage);
#pragma unroll 1
  for (RingPosition ring; now.step < team.end; now.advance(p), ring.advance(kStages)) {
    const int3 at = now.origin(p);
    team.control->done[ring.stage].wait(ring.phase);
    if (now.lead == 0) {
      cute::SM90_TMA_STORE_4D::copy(&p.output_map, team.stages + ring.stage * p.stage_bytes,
                                    team.first_channel, at.x, at.y, at.z);
      cute::tma_store_arrive();
      cute::tma_store_wait<0>();
    }
    fetch(ring.stage);
  }
}

template <class T, int kHeight, int kSpans, int kTeams = teams_of(kHeight)>
__global__ __launch_bounds__(128 * (kTeams + 1),
                             1) void depthwise_band(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool moves = warp >= 4 * kTeams;
  const Team team(p, memory, moves ? warp % 4 : warp / 4, kTeams);
  release_next_kernel();
  if (!moves && threadIdx.x % 128 < kStages) {
    team.control->full[threadIdx.x % 128].init(1);
    team.control->done[threadIdx.x % 128].init(min((p.channels - team.first_channel) / 8, 4));
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (moves) {
    cutlass::arch::warpgroup_reg_dealloc<kTeams == 2 ? 40 : 32>();
    if (warp % 4 < kTeams && cute::elect_one_sync()) move<kHeight>(p, team);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kTeams == 2 ? 232 : 160>();
    compute<T, kHeight, kSpans>(p, team, warp % 4);
  }
}

}  // namespace

void add_kernels(KernelTable& table) {
  each_shape([&]<class T, int kHeight, int kSpans>() {
    add_variant(table, {{kDataTypeOf<T>, kHeight, kSpans}, depthwise_band<T, kHeight, kSpans>});
  });
}

}  // namespace onnxfuse::sm90_band

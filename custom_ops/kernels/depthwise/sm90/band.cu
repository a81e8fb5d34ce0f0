#include <cutlass/arch/reg_reconfig.h>

#include "kernels/depthwise/band_tile.cuh"
#include "kernels/depthwise/sm90/band.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/device/sm90/primitives.cuh"
#include "kernels/epilogue/general.cuh"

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

// A team's way through its steps. Each part of a strip starts with kLead steps that finish no row.
template <int kHeight> struct Cursor {
  static constexpr int kLead = (kHeight - 1) / kStepRows;
  int step, lead = kLead;

  __device__ __forceinline__ void advance(const Params& p) {
    if (lead > 0) {
      --lead;
    } else if (int strip = ++step; p.strip_steps.peel(strip) == 0) {
      lead = kLead;
    }
  }

  // The first output column, row and sample. Rows that share no inputs are better walked across.
  __device__ __forceinline__ int3 origin(const Params& p) const {
    int rest = step, across = kHeight == 1 ? p.strips_across.peel(rest) : 0;
    const int down = p.strip_steps.peel(rest) - lead;
    if (kHeight > 1) across = p.strips_across.peel(rest);
    return {across * (kColumns >> p.sample_shift), down * kStepRows, rest << p.sample_shift};
  }
};

// The first of a lane's two outputs; the second is eight columns on. Eight neighbouring lanes take
// eight neighbouring pixels, which the swizzle puts in different banks.
struct Place {
  int sample, column;

  __device__ __forceinline__ Place(const Params& p, int lane) {
    const int across = lane / 8 * 16 + lane % 8;
    sample = (across << p.sample_shift) / kColumns;
    column = across & ((kColumns >> p.sample_shift) - 1);
  }

  // Of this warp's channels, `shift` columns on. The swizzle repeats every eight pixels.
  __device__ __forceinline__ int offset(int width, int row, int shift) const {
    const int pixel = (sample * kStepRows + row) * width + column + shift;
    return swizzled(pixel * kRowBytes + threadIdx.x / 32 % 4 * 16, kRowBytes);
  }
};

// The zeros of the band would spread an infinity or a NaN to outputs that do not read it. A thread
// that sees such a sum computes its row's results again, from global memory.
template <class T, int kHeight>
__device__ __forceinline__ void repair(const Params& p, int3 origin, int row, int first_channel,
                                       char* staging) {
  const Place place(p, opaque(threadIdx.x) % 32);
  const int sample = origin.z + place.sample, taps = kHeight * p.filter_width;
  if (sample >= p.batch) return;
#pragma unroll 1
  for (int i = 0; i < 8; ++i) {
    const int channel = opaque(first_channel) + i % 4 * 2, shift = i / 4 * 8;
    float sums[2] = {p.bias ? p.bias[channel] : 0, p.bias ? p.bias[channel + 1] : 0};
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) {
      const int r = tap % kHeight, s = tap / kHeight;
      const unsigned y = origin.y + row - p.pad_top + r;
      const unsigned x = origin.x + place.column + shift - p.pad_left + s;
      if (y >= p.height || x >= p.width) continue;
      const int64_t pixel = (sample * p.height + y) * p.width + x;
      const T* inputs = static_cast<const T*>(p.input) + pixel * p.input_pitch + channel;
      const T* weights = static_cast<const T*>(p.weights) + channel * taps + r * p.filter_width + s;
      sums[0] += float(inputs[0]) * float(weights[0]);
      sums[1] += float(inputs[1]) * float(weights[taps]);
    }
    uint32_t word[1];
    common::finish<T>(p.epilogue, sums, word);
    const int offset = place.offset(kColumns >> p.sample_shift, row, shift);
    reinterpret_cast<uint32_t*>(staging + offset)[i % 4] = word[0];
  }
}

// Finishes one row's sums into `to`, and returns false if one may not have been finite.
template <class T>
__device__ __forceinline__ bool stage_row(const Params& p, float (&sums)[16], char* to) {
  float probe = 0;  // An input that is not finite reaches both channels of its pair.
#pragma unroll
  for (int i = 0; i < 4; ++i) probe = fmaf(sums[4 * i], sums[4 * i + 2], probe);
  uint32_t words[8];
  common::finish<T>(p.epilogue, sums, words);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    *reinterpret_cast<uint4*>(to + i * 8 * kRowBytes) = {words[i], words[2 + i], words[4 + i],
                                                         words[6 + i]};
  return isfinite(probe);
}

template <class T, int kHeight, int kSpans>
__device__ __forceinline__ void compute(const Params& p, const Team& team, int warp) {
  const int lane = threadIdx.x % 32, first_channel = team.first_channel + warp * 8;
  if (first_channel >= p.channels) return;
  if (!p.constant_weights) wait_for_inputs();
  uint32_t bands[4][kHeight][kSpans];
  band::load_bands(p.weights, p.filter_width, first_channel, bands);
  float4* const bias = team.control->bias + warp * 4;
  if (lane < 16)
    reinterpret_cast<float*>(bias)[lane] =
        p.bias ? p.bias[first_channel + lane / 4 * 2 + lane % 2] : 0;
  __syncwarp();
  wait_for_inputs();

  const Place place(p, lane);
  float sums[kHeight][16] = {};
  RingPosition ring;
#pragma unroll 1
  for (Cursor<kHeight> now{team.begin}; now.step < team.end; now.advance(p)) {
    char* const stage = team.stages + ring.stage * p.stage_bytes;
    team.control->full[ring.stage].wait(ring.phase);
#pragma unroll 1
    for (int row = 0; row < kStepRows; ++row) {
      Vector<T, 8> inputs[kSpans + 2];
#pragma unroll
      for (int i = 0; i < kSpans + 2; ++i) {
        const int offset = place.offset(p.box_width, row, i % 2 * 4) + i / 2 * 8 * kRowBytes;
        inputs[i] = Vector<T, 8>::load(reinterpret_cast<const T*>(stage + kStagingBytes + offset));
      }
      band::add_row<T>(inputs, bands, bias, p.zero, sums);
      if (now.lead > 0) continue;
      char* const to = stage + place.offset(kColumns >> p.sample_shift, row, 0);
      if (!stage_row<T>(p, sums[kHeight - 1], to)) [[unlikely]]
        repair<T, kHeight>(p, now.origin(p), row, first_channel, stage);
      __syncwarp();
    }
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

template <class T, int kHeight, int kSpans> void add_filter(KernelTable& table) {
  add_variant(table, {kDataTypeOf<T>, kHeight, kSpans, depthwise_band<T, kHeight, kSpans>});
}

template <class T> void add_filters(KernelTable& table) {
  add_filter<T, 1, 5>(table);
  add_filter<T, 1, 9>(table);
  add_filter<T, 5, 2>(table);
  add_filter<T, 7, 3>(table);
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_filters<__half>(table);
  add_filters<__nv_bfloat16>(table);
}

}  // namespace onnxfuse::sm90_band

// A block's part of a sample, and the copies that bring its operands.
#pragma once

#include "kernels/device/inbox.cuh"
#include "kernels/gemm/sm90/producers.cuh"
#include "kernels/sample/sm90/params.hpp"

namespace onnxfuse::sm90_sample {

struct Share {
  char* memory;
  int lane, warp, group;
  int sample, rank, first_group, groups;

  __device__ __forceinline__ Share(const Params& p, char* shared)
      : memory(shared),
        lane(threadIdx.x % 32),
        warp(__shfl_sync(~0u, threadIdx.x / 32, 0)),
        group(warp / 4),
        sample(blockIdx.x),
        rank(p.split.peel(sample)),
        first_group(p.split.divide(p.groups * rank)),
        groups(p.split.divide(p.groups * (rank + 1)) - first_group) {
    if (p.backwards) sample = p.filter.batch - 1 - sample;
  }

  __device__ __forceinline__ Header& header() const { return *at<Header>(0); }
  template <class T> __device__ __forceinline__ T* at(int offset) const {
    return reinterpret_cast<T*>(memory + offset);
  }
  __device__ __forceinline__ bool has_channels() const { return group < groups; }
  // The first of this warp's sixteen.
  __device__ __forceinline__ int first_channel() const { return first_group * kGroup + warp * 16; }
};

template <Repertoire kKnows> __device__ __forceinline__ bool has_gate(const Params& p) {
  return kKnows & knows::kRare && p.gate.hidden;
}

__device__ __forceinline__ Barrier& barrier_at(uint64_t& word) {
  return reinterpret_cast<Barrier&>(word);
}

// By one thread. The first warpgroup starts while the others' weights are still on their way.
template <int kTaps>
__device__ __forceinline__ void fetch_expansion(const Params& p, const Share& share) {
  Header& header = share.header();
  const auto fetch_chunks = [&](const CUtensorMap& map, uint64_t& full, int to, int step, int row) {
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk)
      cute::SM90_TMA_LOAD_2D::copy(&map, &full, kEvictNormal, share.memory + to + chunk * step,
                                   chunk * kGroup, row);
  };
  if (!p.filter.constant_weights) wait_for_inputs();
#pragma unroll 1
  for (int group = 0; group < share.groups; ++group) {
    constexpr int kChunkBytes = kGroup * kRowBytes, kTapsBytes = 2 * kTaps;
    const int channel = (share.first_group + group) * kGroup;
    const int taps_bytes = min(kGroup, p.filter.out.filters - channel) * kTapsBytes;
    uint64_t& full = header.weights_full[group];
    barrier_at(full).arrive_and_expect_tx(p.chunks * kChunkBytes + taps_bytes);
    fetch_chunks(p.expand_weights, full, p.weights_offset + group * p.chunks * kChunkBytes,
                 kChunkBytes, channel);
    cute::SM90_BULK_COPY_G2S::copy(
        static_cast<const char*>(p.filter.weights) + channel * kTapsBytes, &full,
        share.memory + p.taps_offset + group * kGroup * kTapsBytes, taps_bytes);
    if (group > 0) continue;
    barrier_at(header.input_full).arrive_and_expect_tx(p.chunks * p.area * kRowBytes);
    wait_for_inputs();
    fetch_chunks(p.input, header.input_full, p.input_offset, p.input_chunk_bytes,
                 share.sample * p.area);
  }
}

// By one thread. The weights lie by [group of channels, group of filters].
__device__ __forceinline__ void fetch_projection(const Params& p, const Share& share) {
  constexpr int kBytes = kFilters * kRowBytes;
  Header& header = share.header();
  barrier_at(header.projection_full).arrive_and_expect_tx(share.groups * p.filter_groups * kBytes);
  barrier_at(header.expanded).wait(0);
  char* to = share.memory + p.input_offset;
#pragma unroll 1
  for (int group = share.first_group; group < share.first_group + share.groups; ++group) {
#pragma unroll 1
    for (int filters = 0; filters < p.filter_groups; ++filters, to += kBytes)
      cute::SM90_TMA_LOAD_5D::copy(&p.project_weights, &header.projection_full, kEvictNormal, to,
                                   group * kGroup, 0, filters * kFilters / 8, 0, 0);
  }
}

}  // namespace onnxfuse::sm90_sample

// The two threads that feed the Hopper implicit-GEMM kernel's rings through TMA.
#pragma once

#include "kernels/device/launch.cuh"
#include "kernels/gemm/sm90/shares.cuh"

namespace onnxfuse::sm90 {

// `go_on(ring, position, sample)` may fill further stages for each tile.
template <bool kPrologue, bool kSideFirst, class GoOn>
__device__ __forceinline__ void produce_inputs(const Params& p, const Shared& shared,
                                               const Share& share, GoOn go_on) {
  cute::prefetch_tma_descriptor(&p.input);
  if (p.gated || p.main_copies < p.copies) cute::prefetch_tma_descriptor(&p.side_input);
  int first_chunk = share.begin, first_taps[3];
  int tap = p.copies_per_chunk.peel(first_chunk);
#pragma unroll
  for (int i = 0; i < 3; ++i) first_taps[i] = p.kernel[i].peel(tap);

  RingPosition ring{0, 1};
  for (int index = share.first_tile; index < p.tiles; index += p.clusters) {
    const Tile tile(p, index, 0);
    int sample = tile.first_row, position[3], at[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      position[i] = p.walked[i].peel(sample);
      at[i] = position[i] * p.stride[i] + p.lower[i];
    }
    int channel = first_chunk * p.chunk_channels;
    if (p.isolated_groups)
      sample = tile.group;
    else
      channel += tile.group * p.group_channels;
    int s = first_taps[0], r = first_taps[1], t = first_taps[2];
    if (index == share.first_tile) wait_for_inputs();

#pragma unroll 1
    for (int copy = share.begin; copy < share.end; ++copy, ring.advance(p.input_stages)) {
      shared.input_empty[ring.stage].wait(ring.phase);
      uint64_t* full = word_of(shared.input_full[ring.stage]);
      char* to = shared.inputs + ring.stage * p.input_stage_bytes;
      if (!kPrologue && (kSideFirst ? copy < p.copies - p.main_copies : copy >= p.main_copies)) {
        shared.input_full[ring.stage].arrive_and_expect_tx(p.tile_rows * p.row_bytes);
        cute::SM90_TMA_LOAD_IM2COL_4D::copy(
            &p.side_input, full, to, (kSideFirst ? copy : copy - p.main_copies) * p.chunk_channels,
            position[0] * p.shortcut_stride[0], position[1] * p.shortcut_stride[1], sample, 0, 0);
        continue;
      }
      shared.input_full[ring.stage].arrive_and_expect_tx(p.copy_bytes);
      const uint16_t dy = r * p.dilation[1], dz = t * p.dilation[2];
      const auto walk = [&](char* target, uint16_t dx) {
        if (p.rank == 2)
          cute::SM90_TMA_LOAD_IM2COL_4D::copy(&p.input, full, target, channel, at[0], at[1], sample,
                                              dx, dy);
        else if (p.rank == 1)
          cute::SM90_TMA_LOAD_IM2COL_3D::copy(&p.input, full, target, channel, at[0], sample, dx);
        else
          cute::SM90_TMA_LOAD_IM2COL_5D::copy(&p.input, full, target, channel, at[0], at[1], at[2],
                                              sample, dx, dy, dz);
      };
      if (kPrologue || p.rank == 0) {
        cute::SM90_TMA_LOAD_2D::copy(&p.input, full, kEvictNormal, to, channel, tile.first_row);
      } else {
        walk(to, s * p.dilation[0]);
        if (p.odd_phase_offset) walk(to + p.odd_phase_offset, 1);
      }
      if (kPrologue && p.gated)
        cute::SM90_TMA_LOAD_2D::copy(&p.side_input, full, kEvictNormal, to + p.tile_rows * 128,
                                     channel, sample);
      if (p.copies_per_chunk.value() > 1) {
        if (++s < p.kernel[0].value()) continue;
        s = 0;
        if (++r < p.kernel[1].value()) continue;
        r = 0;
        if (++t < p.kernel[2].value()) continue;
        t = 0;
      }
      channel += p.chunk_channels;
    }
    go_on(ring, position, sample);
  }
}

// What the rings cannot hold yet, the blocks bring into L2 between them.
__device__ __forceinline__ void prefetch_share(const Prefetch& range) {
  const int64_t offset = blockIdx.x * range.block_bytes;
  if (const int64_t bytes = min(range.block_bytes, range.bytes - offset); bytes > 0)
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(range.data + offset, int(bytes));
}

// Fills the ring's next stage with one chunk of one tap, or of several that are `step` apart.
template <int kTaps = 1>
__device__ __forceinline__ void load_weights(const Rings& p, const Shared& shared,
                                             RingPosition& ring, const CUtensorMap& map,
                                             int total_bytes, int channel, int first_run, int tap,
                                             int step = 0) {
  shared.weight_empty[ring.stage].wait(ring.phase);
  shared.weight_full[ring.stage].arrive_and_expect_tx(total_bytes);
  const int bytes = total_bytes / kTaps;
#pragma unroll
  for (int i = 0; i < kTaps; ++i)
    cute::SM90_TMA_LOAD_5D::copy(&map, word_of(shared.weight_full[ring.stage]), kEvictNormal,
                                 shared.weights + ring.stage * p.weight_stage_bytes + i * bytes,
                                 channel, 0, first_run, 0, tap + i * step);
  ring.advance(p.weight_stages);
}

// Constant weights are loaded while the kernel ahead is still running. `go_on(ring)` may fill
// further stages for each tile.
template <bool kSideFirst, class GoOn>
__device__ __forceinline__ void produce_weights(const Params& p, const Shared& shared,
                                                const Share& share, int columns, int run,
                                                GoOn go_on) {
  if (!p.constant_weights) wait_for_inputs();
  const int taps = p.copies_per_chunk.value() * p.steps_per_copy;
  const int main_steps = max(min(share.end, p.main_copies) - share.begin, 0) * p.steps_per_copy;
  const int first_side = max(share.begin, p.main_copies);
  int first_chunk = share.begin;
  const int first_tap = p.copies_per_chunk.peel(first_chunk) * p.steps_per_copy;

  for (const Prefetch& range : p.prefetches) prefetch_share(range);

  RingPosition ring{0, 1};
  for (int index = share.first_tile; index < p.tiles; index += p.clusters) {
    const Tile tile(p, index, columns);
    const int first_run = tile.first_filter / run;
    const auto load = [&](const CUtensorMap& map, int channel, int tap) {
      load_weights(p, shared, ring, map, columns * p.row_bytes, channel, first_run, tap);
    };
    const auto load_side = [&] {
#pragma unroll 1
      for (int copy = first_side; copy < share.end; ++copy)
        load(p.side_weights, (copy - p.main_copies) * p.chunk_channels, 0);
    };
    if (kSideFirst) load_side();
    int channel = first_chunk * p.chunk_channels, tap = first_tap;
#pragma unroll 1
    for (int step = 0; step < main_steps; ++step) {
      load(p.weights, channel, tap + tile.tap);
      if (++tap == taps) tap = 0, channel += p.chunk_channels;
    }
    if (!kSideFirst) load_side();
    go_on(ring);
    if (p.resident_weights) break;
  }
}

}  // namespace onnxfuse::sm90

// Attention on tensor cores. A block takes a run of one head's queries, and its keys and values
// pass through shared memory a tile at a time. Each query keeps the largest score so far, and
// rescales its sums when that grows, so the scores never leave the registers.
#pragma once

#include <cfloat>

#include "kernels/device/mma.cuh"
#include "kernels/device/vector.cuh"
#include "kernels/memory/elementwise.cuh"
#include "ops/attention.hpp"

namespace onnxfuse::attention {

inline constexpr int kWarps = 4, kThreads = 32 * kWarps;

// Heads are filled with zeros up to `channels`. A warp has `bands` of 16 queries.
template <int channels, int keys, int bands> struct Tile {
  static constexpr int kChannels = channels, kKeys = keys, kBands = bands;
  static constexpr int kQueries = kWarps * bands * 16;
  // An odd number of 16-byte chunks, so that eight rows fall in different banks.
  static constexpr int kPitch = channels + 8;
  // Two stages of keys and values. The queries start out in the second.
  static constexpr int kStage = 2 * keys * kPitch, kSharedBytes = 2 * kStage * 2;
  static_assert(kQueries <= 2 * keys);
};

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// load_matrices(), with each matrix transposed.
__device__ __forceinline__ void load_transposed_matrices(const void* row, uint32_t (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row)));
}

// Starts to fill kRows rows of shared memory from token `first` on, with zeros past `length`.
template <class T, class Tile, int kRows>
__device__ __forceinline__ void fetch(T* to, const Attention::Operand& from, int channels,
                                      unsigned head, const Attention::Rows& rows, int first,
                                      int length) {
  // Each request to L2 costs the same up to a line, so neighbouring threads take one row.
  constexpr int kLanes = Tile::kChannels > 32 && Tile::kChannels <= 64 ? 8 : 4;
  constexpr int kRowsAtOnce = kThreads / kLanes, kPasses = kRows / kRowsAtOnce;
  constexpr int kPieces = ceil_div(Tile::kChannels, 8 * kLanes);
  const int own_row = threadIdx.x / kLanes, channel = threadIdx.x % kLanes * 8;
  if (channel >= Tile::kChannels) return;
  const T* base = head_of<T>(from, 0, head) + channel;
  const auto target = [&](int i) {
    return to + (own_row + i / kPieces * kRowsAtOnce) * Tile::kPitch + channel +
           i % kPieces * kLanes * 8;
  };
  CopyBatch<kPasses * kPieces> batch;
#pragma unroll
  for (int i = 0; i < kPasses * kPieces; ++i) {
    const int token = first + own_row + i / kPieces * kRowsAtOnce,
              further = i % kPieces * kLanes * 8;
    const T* source = base + rows[min(token, length - 1)] * unsigned(from.pitch);
    batch.start(i, {target(i), source + further, token < length && channel + further < channels});
  }
#pragma unroll
  for (int i = 0; i < kPasses * kPieces; ++i) batch.land(i, target(i));
}

// The factor of one row of shared memory, in cosine attention.
template <class T> __device__ __forceinline__ float factor_of(const Attention& a, const T* row) {
  float squares = 0;
#pragma unroll 1
  for (int c = 0; c < a.key_channels; c += 8) {
    const auto chunk = Vector<T, 8>::load(row + c);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += chunk[i] * chunk[i];
  }
  return fminf(rsqrtf(squares), __fdividef(1, a.min_norm));
}

// A lane's score [n][i] of a band is that of query lane / 4 + i / 2 * 8 and key
// n * 8 + lane % 4 * 2 + i % 2.
template <class Tile> using Scores = float[Tile::kBands][Tile::kKeys / 8][4];

template <class Tile>
__device__ __forceinline__ void add_term(Scores<Tile>& scores, const Attention& a,
                                         const Attention::Term& term, unsigned sequence,
                                         unsigned head, int query, int key) {
  const float* base = term.at(sequence, head);
#pragma unroll
  for (int r = 0; r < 2 * Tile::kBands; ++r) {
    const float* row = base + min(query + r * 8, a.queries - 1) * term.query_stride + key;
#pragma unroll
    for (int j = 0; j < Tile::kKeys / 4; ++j)
      if (key + j / 2 * 8 + j % 2 < a.keys)
        scores[r / 2][j / 2][r % 2 * 2 + j % 2] += row[j / 2 * 8 + j % 2];
  }
}

template <class T, class Tile, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    tiled_kernel(const __grid_constant__ Attention a) {
  constexpr int kBands = Tile::kBands, kKeys = Tile::kKeys, kPitch = Tile::kPitch;
  constexpr int kSteps = Tile::kChannels / 16;
  constexpr float kLog2E = 1.44269504f;
  extern __shared__ uint4 shared[];
  T* const stages = reinterpret_cast<T*>(shared);
  if constexpr (!kMultiplies<T>) return absent();
  release_next_kernel();

  const unsigned runs = ceil_div(a.queries, Tile::kQueries), pair = blockIdx.x / runs;
  const unsigned sequence = pair / a.heads, head = pair % a.heads;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * kBands * 16;
  const int first_query = blockIdx.x % runs * Tile::kQueries;
  const auto query_rows = a.rows_of(sequence, a.queries), key_rows = a.rows_of(sequence, a.keys);
  const auto fetch_keys = [&](T* stage, int first) {
    fetch<T, Tile, kKeys>(stage, a.k, a.key_channels, head, key_rows, first, a.keys);
    fetch<T, Tile, kKeys>(stage + kKeys * kPitch, a.v, a.value_channels, head, key_rows, first,
                          a.keys);
    commit_copies();
  };
  elementwise::wait_knowing(head, query_rows.first, key_rows.first, first_query);

  T* const warp_tile = stages + Tile::kStage + warp_row * kPitch;
  fetch<T, Tile, Tile::kQueries>(stages + Tile::kStage, a.q, a.key_channels, head, query_rows,
                                 first_query, a.queries);
  fetch_keys(stages, 0);
  await_copies<0>();
  __syncthreads();
  uint32_t q[kBands][kSteps][4];
#pragma unroll
  for (int b = 0; b < kBands; ++b)
#pragma unroll
    for (int s = 0; s < kSteps; ++s)
      load_matrices(warp_tile + (b * 16 + lane % 16) * kPitch + s * 16 + lane / 16 * 8, q[b][s]);

  // Only tiles of one band take cosines. Lane l has the factor of query l % 16.
  const bool is_cosine = kBands == 1 && a.is_cosine();
  const float q_factor = is_cosine ? factor_of(a, warp_tile + lane % 16 * kPitch) : 1;
  // A positive scale with nothing after it can wait for the exponent.
  const bool has_terms = a.terms[0].data || a.terms[1].data || a.head_scales;
  const float rate = has_terms ? kLog2E : a.scale * kLog2E;
  float sums[kBands][2 * kSteps][4] = {}, totals[2 * kBands] = {}, peaks[2 * kBands];
#pragma unroll
  for (float& peak : peaks) peak = -FLT_MAX;  // finite, so that masked keys give 0 and not NaN

  for (int first = 0, stage = 0; first < a.keys; first += kKeys, stage ^= Tile::kStage) {
    await_copies<0>();
    __syncthreads();
    if (first + kKeys < a.keys) fetch_keys(stages + (stage ^ Tile::kStage), first + kKeys);
    if (first_query + warp_row >= a.queries) continue;

    Scores<Tile> scores = {};
    const T* k = stages + stage + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 8;
#pragma unroll
    for (int s = 0; s < kSteps; ++s)
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        uint32_t words[4];
        load_matrices(k + n * 16 * kPitch + s * 16, words);
#pragma unroll
        for (int b = 0; b < kBands; ++b) {
          mma<T>(scores[b][2 * n], q[b][s], words[0], words[1]);
          mma<T>(scores[b][2 * n + 1], q[b][s], words[2], words[3]);
        }
      }

    const int key = first + lane % 4 * 2;
    const auto for_scores = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kBands * kKeys / 2; ++i) {
        const int b = i / (kKeys / 2), n = i / 4 % (kKeys / 8);
        visit(scores[b][n][i % 4], b * 2 + i / 2 % 2, key + n * 8 + i % 2);
      }
    };
    if (is_cosine) {
      float rows[2], columns[kKeys / 32];
#pragma unroll
      for (int r = 0; r < 2; ++r) rows[r] = __shfl_sync(~0u, q_factor, r * 8 + lane / 4);
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i)
        columns[i] = factor_of(a, stages + stage + (i * 32 + lane) * kPitch);
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        const float column = __shfl_sync(~0u, columns[j / 8], j / 2 % 4 * 8 + lane % 4 * 2 + j % 2);
#pragma unroll
        for (int r = 0; r < 2; ++r) (scores[0][j / 2][r * 2 + j % 2] *= rows[r]) *= column;
      }
    }
    if (has_terms) {
      const float scale = a.scale_of(head);
      for_scores([&](float& score, int, int) { score *= scale; });
#pragma unroll 1
      for (int t = 0; t < 2; ++t)
        if (a.terms[t].data)
          add_term<Tile>(scores, a, a.terms[t], sequence, head, first_query + warp_row + lane / 4,
                         key);
    }
    if (first + kKeys > a.keys)
      for_scores([&](float& score, int, int at) { score = at < a.keys ? score : -INFINITY; });

    float raised[2 * kBands];
#pragma unroll
    for (int r = 0; r < 2 * kBands; ++r) raised[r] = peaks[r];
    for_scores([&](float& score, int r, int) { raised[r] = fmaxf(raised[r], score); });
#pragma unroll
    for (int r = 0; r < 2 * kBands; ++r) {
      raised[r] = fmaxf(raised[r], __shfl_xor_sync(~0u, raised[r], 1));
      raised[r] = fmaxf(raised[r], __shfl_xor_sync(~0u, raised[r], 2));
      const float fade = power_of_two((peaks[r] - raised[r]) * rate);
      peaks[r] = raised[r], totals[r] *= fade;
#pragma unroll
      for (int j = 0; j < 4 * kSteps; ++j) sums[r / 2][j / 2][r % 2 * 2 + j % 2] *= fade;
    }
    // The difference comes first: a product with a mask near float32's limit would overflow.
    for_scores([&](float& score, int r, int) {
      totals[r] += score = power_of_two((score - peaks[r]) * rate);
    });

    const T* v = stages + stage + (kKeys + lane % 16) * kPitch + lane / 16 * 8;
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
      uint32_t weights[kBands][4];
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) {
        const float* two = &scores[i / 4][2 * n + i / 2 % 2][i % 2 * 2];
        weights[i / 4][i % 4] = pack_pair<T>(two[0], two[1]);
      }
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        uint32_t words[4];
        load_transposed_matrices(v + n * 16 * kPitch + s * 16, words);
#pragma unroll
        for (int b = 0; b < kBands; ++b) {
          mma<T>(sums[b][2 * s], weights[b], words[0], words[1]);
          mma<T>(sums[b][2 * s + 1], weights[b], words[2], words[3]);
        }
      }
    }
  }

  // Each warp turns its results into whole chunks through its own rows of shared memory.
  __syncthreads();
#pragma unroll
  for (int r = 0; r < 2 * kBands; ++r) {
    totals[r] += __shfl_xor_sync(~0u, totals[r], 1);
    totals[r] += __shfl_xor_sync(~0u, totals[r], 2);
    const float share = __fdividef(1, totals[r]);
    const bool is_void = a.zero_nan && !(totals[r] > 0);
    auto* row = reinterpret_cast<uint32_t*>(warp_tile + (r * 8 + lane / 4) * kPitch);
#pragma unroll
    for (int n = 0; n < 2 * kSteps; ++n) {
      const float* two = &sums[r / 2][n][r % 2 * 2];
      row[n * 4 + lane % 4] = is_void ? 0 : pack_pair<T>(two[0] * share, two[1] * share);
    }
  }
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 2 * kBands; ++r) {
    const int row = r * 8 + lane / 4, query = first_query + warp_row + row;
    if (query >= a.queries) break;
    T* y = head_of<T>(a.result(), query_rows[query], head);
#pragma unroll
    for (int c = 0; c < Tile::kChannels; c += 32)
      if (const int at = c + lane % 4 * 8; at < a.value_channels)
        Vector<T, 8>::load(warp_tile + row * kPitch + at).store(y + at);
  }
}

}  // namespace onnxfuse::attention

// A sample's squeeze-excite gate, across its cluster. Each weight is used once, so it goes from
// memory straight to a product's registers.
#pragma once

#include "kernels/depthwise/gate.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/sample/sm90/share.cuh"

namespace onnxfuse::sm90_sample {

inline constexpr int kPieceColumns = 32;

// Sixteen rows of a matrix by kPieceColumns, with zeros past its size. A lane has eight
// neighbouring columns, which is not a product's own order, but is the same for the vector.
template <class T> struct Piece {
  Vector<uint32_t, 4> rows[2];

  // With kAligned, the matrix has whole runs of eight columns.
  template <bool kAligned>
  __device__ __forceinline__ void load(const void* matrix, int2 size, int2 corner) {
    const int column = corner.x + threadIdx.x % 4 * 8;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = corner.y + i * 8 + threadIdx.x % 32 / 4;
      const int count = row < size.y ? size.x - column : 0;
      const auto* const from =
          static_cast<const uint16_t*>(matrix) + unsigned(row * size.x + column);
      rows[i] = {};
      if constexpr (kAligned) {
        if (count > 0) rows[i] = Vector<uint32_t, 4>::load(reinterpret_cast<const uint32_t*>(from));
      } else {
#pragma unroll
        for (int j = 0; j < 8; ++j)
          rows[i].words[j / 2] |= (j < count ? from[j] : 0u) << j % 2 * 16;
      }
    }
  }

  // Sums 0 and 2 are those of the rows lane / 4 and lane / 4 + 8.
  __device__ __forceinline__ void add_product(const void* vector, float (&sums)[4]) const {
    const auto [x] =
        Vector<uint32_t, 4>::load(static_cast<const uint32_t*>(vector) + threadIdx.x % 4 * 4);
    const uint32_t *const a = rows[0].words, *const b = rows[1].words;
#pragma unroll
    for (int i = 0; i < 4; i += 2) mma<T>(sums, {a[i], b[i], a[i + 1], b[i + 1]}, x[i], x[i + 1]);
  }
};

// Replaces the means in the block's vector by the gates. The inbox has been opened.
template <class T> class Gate {
  static constexpr int kPieces = 4;  // that are loaded at once

 public:
  __device__ __forceinline__ Gate(const Params& p, const Share& share)
      : p_(p), g_(p.gate), share_(share), vector_(share.at<T>(p.vector_offset)) {}

  // Each loop loads its first weights before it meets the other warps.
  __device__ __forceinline__ void run(const Inbox& inbox) {
    const float hidden_bias = bias_at(g_.squeeze, threadIdx.x, g_.hidden);
    const int half = share_.lane % 2, channel = share_.first_channel() + half * 8 + share_.lane / 4;
    float gate[1] = {bias_at(g_.excite, channel, g_.channels)};
    squeeze(inbox);
    const int step = g_.hidden % 8 ? kPieceColumns : kPieces * kPieceColumns;
    float sums[4] = {};
#pragma unroll 1
    for (int column = 0; column < g_.depth; column += step) {
      load_excite(column);
      if (column == 0) {
        __syncthreads();
        share_hidden(inbox, hidden_bias);
        __syncthreads();
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        if (const int at = i * kPieceColumns; at < min(step, g_.depth - column))
          pieces_[i].add_product(share_.header().hidden + column + at, sums);
    }
    gate[0] += half ? sums[2] : sums[0];
    excitation::activate_gate<false>(g_, gate);
    if (share_.has_channels() && share_.lane % 4 < 2)
      vector_[channel - share_.first_group * kGroup] = T(channel < g_.channels ? gate[0] : 0);
  }

 private:
  static __device__ __forceinline__ float bias_at(const excitation::DenseLayer& layer, int row,
                                                  int rows) {
    return layer.bias && row < rows ? layer.bias[row] : 0;
  }

  // A warp takes its warpgroup's channels in every fourth run of sixteen rows.
  __device__ __forceinline__ void squeeze(const Inbox& inbox) {
    const int2 size{g_.channels, share_.has_channels() ? g_.hidden : 0};
    const int first = (share_.first_group + share_.group) * kGroup;
    float* const to = share_.at<float>(p_.group_sums_offset) + share_.group * g_.depth;
#pragma unroll 1
    for (int top = 0; top < g_.depth; top += 128) {
      const int row = top + share_.warp % 4 * 16;
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        pieces_[i].template load<true>(g_.squeeze.weights, size,
                                       {first + i % 2 * kPieceColumns, row + i / 2 * 64});
      if (top == 0) inbox.await_open(), __syncthreads();
      if (!share_.has_channels()) continue;
      float sums[2][4] = {};
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        pieces_[i].add_product(vector_ + share_.group * kGroup + i % 2 * kPieceColumns,
                               sums[i / 2]);
      // Each lane of a quad has the same four sums, and stores one.
      const int own = share_.lane % 4, at = row + own / 2 * 64 + own % 2 * 8 + share_.lane / 4;
      const float low = own % 2 ? sums[0][2] : sums[0][0], high = own % 2 ? sums[1][2] : sums[1][0];
      if (at < g_.depth) to[at] = own / 2 ? high : low;
    }
  }

  // Every block gets every block's sums, and adds them in the same order.
  __device__ __forceinline__ void share_hidden(const Inbox& inbox, float bias) const {
    const int row = threadIdx.x, split = p_.split.value();
    if (row >= g_.depth) return;
    float* const parts = share_.at<float>(p_.block_sums_offset);
    const int quad = row / 4 * 4;
    float sums[4] = {};
#pragma unroll 1
    for (int group = 0; group < share_.groups; ++group) {
      const auto part =
          Vector<float, 4>::load(share_.at<float>(p_.group_sums_offset) + group * g_.depth + quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    }
#pragma unroll 1
    for (int rank = 0; rank < split; rank += 4)
      inbox.send(min(rank + row % 4, split - 1), parts + share_.rank * g_.depth + quad, sums,
                 rank + row % 4 < split);
    inbox.await_delivery();
    float total[1] = {bias};
#pragma unroll 1
    for (int rank = 0; rank < split; ++rank) total[0] += parts[rank * g_.depth + row];
    excitation::activate_hidden<false>(g_, total);
    reinterpret_cast<T*>(share_.header().hidden)[row] = T(row < g_.hidden ? total[0] : 0);
  }

  // Rows that are not aligned take many loads, and so come a piece at a time.
  __device__ __forceinline__ void load_excite(int column) {
    const int2 size{g_.hidden, share_.has_channels() ? g_.channels : 0};
    const int row = share_.first_channel();
    if (g_.hidden % 8)
      return pieces_[0].template load<false>(g_.excite.weights, size, {column, row});
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      pieces_[i].template load<true>(g_.excite.weights, size, {column + i * kPieceColumns, row});
  }

  const Params& p_;
  const excitation::Gate& g_;
  const Share& share_;
  T* const vector_;
  Piece<T> pieces_[kPieces];
};

}  // namespace onnxfuse::sm90_sample

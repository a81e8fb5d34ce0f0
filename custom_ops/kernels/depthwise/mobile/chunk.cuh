// One warp takes a chunk of a tile's wide channels through the expansion and the filter.
//
// The expansion's sums have the layout of a product's left operand, so they stay in registers. A
// lane has neighbouring columns of every row, and gets the next few from the lane four further on.
// Eight channels of a tap are a diagonal matrix, as in depthwise/tile.cuh.
#pragma once

#include "kernels/depthwise/mobile/copies.cuh"
#include "kernels/device/mma.cuh"

namespace onnxfuse::mobile {

template <class T, int kSize, int kStride, int kRows, Repertoire kKnows> class Chunk {
  static constexpr int kHeight = reach(kRows, kSize, kStride), kLines = kHeight * kStride;
  static constexpr int kColumns = 2 * kStride, kPlaneBytes = plane_bytes(kRows, kSize, kStride);
  // Word 2h + c of a line has half h of the channels, for the lane's output column c.
  using Line = uint32_t[4];
  using Taps = Vector<uint32_t, taps_bytes(kSize) / 4>;

 public:
  // Where the input has pixels: a bit for each row, and a mask for each of the lane's columns.
  struct Inside {
    uint32_t rows, columns[kColumns];

    __device__ __forceinline__ Inside(const Strips& s, const Origin& origin) {
      const int lane = threadIdx.x % 32, top = origin.y * kStride - s.pad_top;
      const uint32_t bits = __ballot_sync(~0u, origin.input_column<kStride>(s, lane) >= 0);
      rows = __ballot_sync(~0u, unsigned(top + lane) < s.height);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) columns[i] = -(bits >> (lane / 4 * kColumns + i) & 1);
    }
  };

  // `first` counts from the start of the slice.
  __device__ __forceinline__ Chunk(const Params& p, char* memory, const char* stage, int first)
      : p_(p), memory_(memory), first_(first), lane_(opaque(threadIdx.x) % 32) {
    input_ = stage + (lane_ / 16 + (p.products ? 0 : first / 8)) * kPlaneBytes + lane_ % 16 * 16;
  }

  // Leaves the results in shared memory, by [chunk, row] as the projection's left operands. The
  // chunk may have only `halves` = 1 of its channels.
  __device__ __forceinline__ void run(const Inside& inside, int halves) const {
    constexpr int kAtOnce = ceil_div(kLines, ceil_div(kLines, 6));
    Line lines[kLines];
    if (p_.products) {
#pragma unroll
      for (int first = 0; first + kAtOnce <= kLines; first += kAtOnce)
        expand<kAtOnce>(first, lines + first);
      if constexpr (constexpr int kRest = kLines % kAtOnce; kRest > 0)
        expand<kRest>(kLines - kRest, lines + kLines - kRest);
    } else {
#pragma unroll
      for (int i = 0; i < kLines; ++i) load_matrices(input_ + i * kLineBytes, lines[i]);
    }
    float probe = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) filter(inside, lines, half, probe);
    if (__any_sync(~0u, probe != probe)) [[unlikely]]
      repair(inside);
    if (halves == 1) [[unlikely]] {
#pragma unroll 1
      for (int i = 0; i < 2 * kRows; ++i) *result_at(i / 2, 1, i % 2) = 0;
    }
  }

 private:
  __device__ __forceinline__ Vector<float, 4> bias_of(const Layer& layer, int half) const {
    return first_sums(layer, memory_, first_ + half * 8, lane_);
  }

  __device__ __forceinline__ const uint32_t* taps_of(int channel) const {
    return reinterpret_cast<uint32_t*>(memory_ + p_.filter.weights_offset + channel * sizeof(Taps));
  }

  __device__ __forceinline__ uint32_t* result_at(int row, int half, int column) const {
    return reinterpret_cast<uint32_t*>(memory_ + p_.filtered_offset + first_ * kRows * 32) +
           (row * 4 + half * 2 + column) * 32 + lane_;
  }

  // kCount lines from line `first` on.
  template <int kCount> __device__ __forceinline__ void expand(int first, Line* lines) const {
    const char* weights = memory_ + p_.expand.weights_offset + (lane_ & 8) * 2 +
                          (first_ + lane_ / 16 * 8 + lane_ % 8) * p_.expand.pitch;
    const char* input = input_ + first * kLineBytes;
    const Vector<float, 4> biases[2] = {bias_of(p_.expand, 0), bias_of(p_.expand, 1)};
    float sums[kCount][8];
#pragma unroll
    for (int i = 0; i < 8 * kCount; ++i) sums[i / 8][i % 8] = biases[i / 4 % 2][i % 4];
    const auto add_product = [&] {
      uint32_t filters[4], pixels[kCount][4];
      load_matrices(weights, filters);
#pragma unroll
      for (int i = 0; i < kCount; ++i) load_matrices(input + i * kLineBytes, pixels[i]);
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i)
        mma<T>(sums[i / 2] + i % 2 * 4, pixels[i / 2], filters[i % 2 * 2], filters[i % 2 * 2 + 1]);
      weights += 32, input += 2 * kPlaneBytes;
    };
    add_product();  // apart from the loop, it reads the biases without a copy of them
    int left = p_.products - 1;
    if constexpr (kLines <= 4) {  // with few sums, the time goes on waiting for the loads
#pragma unroll 1
      for (; left > 2; left -= 3) add_product(), add_product(), add_product();
    }
#pragma unroll 1
    for (; left > 0; --left) add_product();
    common::with_activation<T, kKnows>(p_.expand.epilogue, [&](auto activate) {
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i)
        lines[i / 4][i % 4] = activate(sums[i / 4][i % 4 * 2], sums[i / 4][i % 4 * 2 + 1]);
    });
  }

  // The columns of row y that the lane's two outputs read. The padding is zero, not the
  // expansion of zero.
  static __device__ __forceinline__ void gather(const Inside& inside, int y, const Line* row,
                                                int half, uint32_t (&columns)[kStride + kSize]) {
    const uint32_t mask = opaque(int(inside.rows << (31 - y)) >> 31);
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      columns[i] = row[i % kStride][half * 2 + i / kStride] & inside.columns[i] & mask;
#pragma unroll
    for (int i = kColumns; i < kStride + kSize; ++i)
      columns[i] = __shfl_sync(~0u, columns[i % kColumns], threadIdx.x + i / kColumns * 4);
  }

  // Makes `probe` NaN if an input is not finite. A tall tile's rows leave in two batches, which
  // frees their registers.
  __device__ __forceinline__ void filter(Inside inside, const Line (&lines)[kLines], int half,
                                         float& probe) const {
    constexpr int kEarly = kRows > 2 ? ceil_div(kRows, 2) : kRows;
    const int own = lane_ / 4;
    inside.rows = opaque(inside.rows);
    const Taps taps = Taps::load(taps_of(own / 2 == lane_ % 4 ? first_ + own : p_.slice) +
                                 half * 2 * sizeof(Taps));
    const auto bias = bias_of(p_.filter, half);
    float sums[4 * kRows];
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) sums[i] = bias[i % 4];
#pragma unroll
    for (int y = 0; y < kHeight; ++y) {
      uint32_t columns[kStride + kSize];
      gather(inside, y, lines + y * kStride, half, columns);
#pragma unroll
      for (int i = 0; i < kSize; i += 2) {
        const uint32_t *a = columns + tap_at<kSize, kStride>(i),
                       *b = columns + tap_at<kSize, kStride>(i + 1);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const int r = y - row * kStride;
          if (r < 0 || r >= kSize) continue;
          const uint32_t* weights = taps.words + word_for<kSize>(r, i);
          if (i + 1 < kSize)
            mma<T>(sums + 4 * row, {a[0], a[kStride], b[0], b[kStride]}, weights[0], weights[1]);
          else
            mma<T>(sums + 4 * row, {a[0], a[kStride]}, weights[0]);
        }
      }
      // These outputs read every input between them.
      if (const int top = y + 1 - kSize, row = top / kStride;
          top >= 0 && top % kStride == 0 && (row % (kSize / kStride) == 0 || row == kRows - 1)) {
#pragma unroll
        for (int c = 0; c < kStride; ++c) probe = fmaf(sums[4 * row + 2 * c], 0, probe);
      }
      if (y + 1 == reach(kEarly, kSize, kStride)) store<kEarly>(0, half, sums);
    }
    if constexpr (kEarly < kRows) store<kRows - kEarly>(kEarly, half, sums + 4 * kEarly);
  }

  template <int kCount>
  __device__ __forceinline__ void store(int row, int half, const float* sums) const {
    common::with_activation<T, kKnows>(p_.filter.epilogue, [&](auto activate) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i)
        *result_at(row + i / 2, half, i % 2) = activate(sums[2 * i], sums[2 * i + 1]);
    });
  }

  // The zeros of a diagonal matrix turn an infinity into NaN in the seven channels beside it. This
  // computes the chunk again without them.
  __device__ __forceinline__ void repair(const Inside& inside) const {
#pragma unroll 1
    for (int part = 0; part < 2 * kRows; ++part) {
      const int row = part / 2, half = part % 2;
      const auto bias = bias_of(p_.filter, half);
      const uint32_t* const taps = taps_of(first_ + half * 8 + lane_ % 4 * 2);
      float sums[4] = {bias[0], bias[1], bias[2], bias[3]};
#pragma unroll 1
      for (int r = 0; r < kSize; ++r) {
        Line lines[kStride];
        if (p_.products) expand<kStride>((row * kStride + r) * kStride, lines);
#pragma unroll
        for (int i = 0; i < kStride; ++i) {
          if (!p_.products)
            load_matrices(input_ + ((row * kStride + r) * kStride + i) * kLineBytes, lines[i]);
          if (half) lines[i][0] = lines[i][2], lines[i][1] = lines[i][3];
        }
        uint32_t columns[kStride + kSize];
        gather(inside, row * kStride + r, lines, 0, columns);
#pragma unroll
        for (int i = 0; i < 2 * kSize; ++i) {
          const uint32_t* const word = taps + word_for<kSize>(r, i / 2);
          const float2 w = unpack_pair<T>(word[0] | word[sizeof(Taps) / 4]);
          const float2 x = unpack_pair<T>(columns[tap_at<kSize, kStride>(i / 2) + i % 2 * kStride]);
          sums[i % 2 * 2] += x.x * w.x, sums[i % 2 * 2 + 1] += x.y * w.y;
        }
      }
      store<1>(row, half, sums);
    }
  }

  const Params& p_;
  char* memory_;
  const char* input_;
  int first_;
  unsigned lane_;
};

}  // namespace onnxfuse::mobile

// One team's products: a ring of stages in shared memory, and two sets of operands in registers.
// Turing's ring has one or two stages, and the step after the next waits in registers.
#pragma once

#include "kernels/gemm/pipeline/feeds.cuh"

namespace onnxfuse::sm80_gemm {

// A transform reads its operands along with a product's, and changes the input just before the
// product. Register j of an input holds four bytes of channels of the half j / 2, in the row j % 2.
// Unless it leaves them unchanged, it gets float32 inputs whole and rounds them to TF32.
struct Unchanged {
  struct Operands {};
  __device__ __forceinline__ Operands read(const auto&, int) const { return {}; }
  __device__ __forceinline__ uint32_t operator()(uint32_t x, Operands, int, int) const { return x; }
};

template <class S, bool kRelu> struct Affine {
  using T = typename S::Element;
  using Values = Vector<float, 4 / sizeof(T)>;
  struct Operands {
    Values scale[2], shift[2];
  };
  const Clamp& clamp;

  __device__ __forceinline__ Operands read(const PrologueFeed<S>& feed, int product) const {
    const Values* at =
        reinterpret_cast<Values*>(shared_at(feed.side)) + S::lane() % 4 + product * 8;
    return {{at[0], at[4]}, {at[S::kRowBytes / 4], at[S::kRowBytes / 4 + 4]}};
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t word, const Operands& with, int,
                                                 int j) const {
    const Values &scale = with.scale[j / 2], &shift = with.shift[j / 2];
    if constexpr (sizeof(T) == 4) {
      const float x = __uint_as_float(word) * scale[0] + shift[0];
      return round_to_tf32(detail::clip(x, clamp.low, clamp.high));
    } else {
      const float2 in = unpack_pair<T>(word);
      const float x = in.x * scale[0] + shift[0], y = in.y * scale[1] + shift[1];
      return kRelu ? pack_relu_pair<T>(x, y) : pack_clamped_pair<T>(clamp, x, y);
    }
  }
};

template <class S> struct Gate {
  struct Operands {
    uint32_t gates[S::kTilesM][4];
  };
  uint32_t rows[S::kTilesM];  // of the gates that this lane gives to ldmatrix

  __device__ __forceinline__ Gate(const Params& p, const Place& place) {
#pragma unroll
    for (int m = 0; m < S::kTilesM; ++m) {
      const int row =
          min(place.first_row + S::warp_row() + m * 16 + int(S::lane() % 16), p.rows - 1);
      rows[m] = (p.area.divide(row) - p.area.divide(place.first_row)) * S::kRowBytes +
                S::lane() / 16 * kUnitBytes;
    }
  }

  __device__ __forceinline__ Operands read(const PrologueFeed<S>& feed, int product) const {
    Operands operands;
#pragma unroll
    for (int m = 0; m < S::kTilesM; ++m)
      load_matrices(shared_at(feed.side + rows[m]) + product * 32, operands.gates[m]);
    return operands;
  }

  __device__ __forceinline__ uint32_t operator()(uint32_t word, const Operands& with, int m,
                                                 int j) const {
    if constexpr (sizeof(typename S::Element) == 4)
      return round_to_tf32(__uint_as_float(word) * __uint_as_float(with.gates[m][j]));
    else
      return multiply_pairs<typename S::Element>(word, with.gates[m][j]);
  }
};

// Waits until at most `stages - kDone` groups of copies are under way. The count must be a
// constant.
template <int kDone> __device__ __forceinline__ void await_stage(int stages) {
  await_copies<6 - kDone>();
  await_copies<4 - kDone>(stages < 6);
  await_copies<3 - kDone>(stages < 4);
  await_copies<2 - kDone>(stages < 3);
}

template <class S, class Feeder> struct Mainloop {
  using T = typename S::Element;
  static constexpr int kSlotBytes = WeightCopier<S>::kSlotBytes;

  const Params& p;
  Feeder& feed;
  const uint32_t ring;  // of the weights
  const int steps;

  __device__ __forceinline__ void fill() const {
#pragma unroll 1
    for (int step = 0; step < (kTuring ? 1 : p.stages); ++step) {
      if (step < steps) feed.fetch(step, ring + step * kSlotBytes);
      commit_copies();
    }
  }

  // Turing's way: stores a step, and starts to load the next, which has a whole step to arrive.
  __device__ __forceinline__ void restage(int step, uint32_t next_weights) const {
    feed.land();
    if (step + 1 < steps) feed.fetch(step + 1, next_weights);
  }

  // A step's last product comes after the barrier. Its operands are in registers by then, so it
  // hides the reading of the next stage, and its own stage can already be filled again.
  template <class Sums, class Transform>
  __device__ __forceinline__ void multiply(Sums& accumulator, const Transform& transform) const {
    struct {
      uint32_t a[S::kTilesM][4], b[S::kWarpColumns / 16][4];
      typename Transform::Operands side;
    } operands[2];
    uint32_t slot = 0;
    const auto read = [&](int product) {
      auto& [a, b, side] = operands[product % 2];
      const char* filters = shared_at(ring + slot + (S::swizzled(S::weight_row()) ^ product * 32));
      side = transform.read(feed, product);
#pragma unroll
      for (int m = 0; m < S::kTilesM; ++m) {
        if constexpr (std::is_same_v<Transform, Unchanged>)
          load_operands<T>(feed.row(m, product), a[m]);
        else
          load_matrices(feed.row(m, product), a[m]);
      }
#pragma unroll
      for (int n = 0; n < S::kWarpColumns / 16; ++n)
        load_operands<T>(filters + n * 16 * S::kRowBytes, b[n]);
    };
    const auto issue = [&](int product) {
      auto& [a, b, side] = operands[product % 2];
#pragma unroll
      for (int m = 0; m < S::kTilesM; ++m) {
#pragma unroll
        for (int j = 0; j < 4; ++j) a[m][j] = transform(a[m][j], side, m, j);
#pragma unroll
        for (int i = 0; i < S::kWarpColumns / 8; ++i) {
          const int n = m % 2 ? S::kWarpColumns / 8 - 1 - i : i;  // reuses an operand at the turn
          mma<T>(accumulator.sums[m] + 4 * n, a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
      }
    };

    if constexpr (kTuring) restage(0, ring + next_slot(0, kSlotBytes, p.weight_ring_bytes));
    await_stage<1>(p.stages);
    S::synchronize();
    feed.next_rows();
    read(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int product = 1; product < S::kProducts; ++product) read(product), issue(product - 1);
      const uint32_t freed = ring + slot;
      slot = next_slot(slot, kSlotBytes, p.weight_ring_bytes);
      feed.next_rows();
      if (kTuring && step + 1 < steps) {
        if (feed.lands_in_place()) S::synchronize();
        restage(step + 1, freed);
      }
      await_stage<2>(p.stages);
      S::synchronize();
      read(0);  // after the last step, of a stale stage and for nothing
      issue(S::kProducts - 1);
      if (!kTuring && step + p.stages < steps) feed.fetch(step + p.stages, freed);
      commit_copies();
    }
  }
};

}  // namespace onnxfuse::sm80_gemm

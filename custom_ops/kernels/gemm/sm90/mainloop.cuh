// One consumer warpgroup's products for one tile of the Hopper implicit-GEMM kernel.
#pragma once

#include "kernels/device/mma.cuh"
#include "kernels/device/pairs.cuh"
#include "kernels/gemm/sm90/consumer.cuh"

namespace onnxfuse::sm90 {

// One thread's share of a prologue's table. Entry i holds the scales, then the shifts, of the
// channels 2i and 2i + 1 after `begin`.
__device__ __forceinline__ void load_affine(const Params& p, float4* table, int entries, int begin,
                                            int end, int thread, int threads) {
#pragma unroll 4
  for (int i = thread; i < entries; i += threads) {
    float2 scale{1, 1}, shift{0, 0};
    if (const int channel = begin + 2 * i; channel < end) {
      if (p.input_scale) scale = *reinterpret_cast<const float2*>(p.input_scale + channel);
      if (p.input_shift) shift = *reinterpret_cast<const float2*>(p.input_shift + channel);
    }
    table[i] = {scale.x, scale.y, shift.x, shift.y};
  }
}

template <class T, int kTilesM, int kColumns> struct Mainloop : Consumer {
  using Sums = SumOf<T>[kTilesM][kColumns / 2];
  using Mma = Wgmma<T, kColumns>;

  const Params& p;
  const Share& share;
  const int row_offset;  // of this warpgroup in the tile

  // Steps over the tile that the other consumer takes.
  __device__ __forceinline__ void skip_tile() {
    input.skip(p.input_skip, p.input_stages), weight.skip(p.weight_skip, p.weight_stages);
  }

  __device__ __forceinline__ int main_copies() const {
    return sizeof(T) == 1 ? p.copies - p.leading_copies : p.main_copies;
  }

  // Both operands come from shared memory. Calls `issued` once the last product is under way.
  template <class Issued> __device__ __forceinline__ void multiply(Sums& sums, Issued issued) {
    pin_registers(sums);
    const int whole_end = min(share.end, p.last_products < 4 ? p.last_chunk : main_copies());
    const int main_end = min(share.end, main_copies());
    int copy = share.begin;
    const auto last_chunk = [&]<bool kHalo>() {
      if (p.last_products == 1) multiply_copies<1, kHalo>(sums, copy, main_end);
      if (p.last_products == 2) multiply_copies<2, kHalo>(sums, copy, main_end);
      if (p.last_products == 3) multiply_copies<3, kHalo>(sums, copy, main_end);
    };
    if (p.halo) {
      multiply_copies<4, true>(sums, copy, whole_end);
      last_chunk.template operator()<true>();
    } else if (p.last_products < 4) {
      multiply_copies<4, false>(sums, copy, whole_end);
      last_chunk.template operator()<false>();
    }
    multiply_copies<4, false>(sums, copy, sizeof(T) == 1 ? main_end : share.end);
    issued();
    drain(sums);
  }

  __device__ __forceinline__ void multiply_leading(Sums& sums) {
    pin_registers(sums);
    int copy = p.main_copies;
    if (p.row_bytes == 64) multiply_copies<2, false>(sums, copy, p.copies);
    multiply_copies<4, false>(sums, copy, p.copies);
    drain(sums);
  }

  // multiply(), once resident weights have landed. An 8-bit step is so short that their barriers
  // would take longer than its products.
  template <int kProducts, class Issued>
  __device__ __forceinline__ void multiply_resident(Sums& sums, Issued issued) {
    pin_registers(sums);
    const uint32_t inputs =
        (cute::cast_smem_ptr_to_uint(shared.inputs) + row_offset * p.row_bytes) / 16;
    uint32_t b = weights_at(p.leading_copies);
    int copy = 0;
#pragma unroll 1
    do {
      uint32_t a = inputs + input.stage * (p.input_stage_bytes >> 4);
      await_input();
      int step = 0, column = 0;
#pragma unroll 1
      do {
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kProducts * kTilesM; ++i) {
          const int k = i / kTilesM, m = i % kTilesM;
          Mma::from_shared(sums[m],
                           uint64_t{p.descriptor} << 32 | (a + 128 * kProducts * m + 2 * k),
                           uint64_t{p.descriptor} << 32 | (b + 2 * k));
        }
        cute::warpgroup_commit_batch();
        if (step == 0 && copy > 0) cute::warpgroup_wait<1>(), release(held_input);
        a += p.tap_step, b += p.weight_stage_bytes >> 4;
        if (++column == p.tap_columns) column = 0, a += p.tap_row_step;
      } while (++step < p.steps_per_copy);
      next_input();
    } while (++copy < main_copies());
    issued();
    weight = {};
    drain(sums);
  }

  template <int kProducts, bool kHalo>
  __device__ __forceinline__ void multiply_copies(Sums& sums, int& copy, int end) {
    const uint32_t inputs =
        (cute::cast_smem_ptr_to_uint(shared.inputs) + row_offset * p.row_bytes) / 16;
    const auto block_offset = [&](int m) { return m * 4 * p.row_bytes; };
    const auto multiply_tap = [&](uint32_t a, auto advance) {
      multiply_step<Mma, kProducts>(sums, p.descriptor, a, weights_at(weight.stage), block_offset,
                                    advance);
    };
#pragma unroll 1
    for (; copy < end; ++copy) {
      uint32_t a = inputs + input.stage * (p.input_stage_bytes >> 4);
      await_input();
      if constexpr (kHalo) {
#pragma unroll 1
        for (int step = 0, column = 0; step < p.steps_per_copy; ++step)
          multiply_tap(a, [&] {
            held_input = shared.spare, a += p.tap_step;
            if (++column == p.tap_columns) column = 0, a += p.tap_row_step;
          });
        next_input();
      } else {
        multiply_tap(a, [&] { next_input(); });
      }
    }
  }

  // The input passes through registers, where the prologue is applied. `first_row` is the tile's.
  template <bool kGates, Repertoire kKnows, class Issued>
  __device__ __forceinline__ void transform_and_multiply(Sums& sums, int first_row, Issued issued) {
    const int lane = threadIdx.x % 32, warp_row = row_offset + threadIdx.x % 128 / 32 * 16;
    int gates[2 * kTilesM];  // where each row's gate lies in a stage
#pragma unroll
    for (int i = 0; i < 2 * kTilesM; ++i) {
      const int row = min(first_row + warp_row + i / 2 * 64 + i % 2 * 8 + lane / 4, p.pixels - 1);
      gates[i] = (p.tile_rows + p.area.divide(row) - p.area.divide(first_row)) * 128 + lane % 4 * 4;
    }
    Barrier* read;  // of the stage that was transformed last
    const auto transform = [&](int copy, uint32_t (&a)[4 * kTilesM][4]) {
      const char* stage = shared.inputs + input.stage * p.input_stage_bytes;
      shared.input_full[input.stage].wait(input.phase);
#pragma unroll
      for (int i = 0; i < 4 * kTilesM; ++i) {
        const int row = warp_row + i % kTilesM * 64 + lane % 16;
        load_matrices(stage + swizzled(row * 128 + i / kTilesM * 32 + lane / 16 * 16, 128), a[i]);
      }
      // Register j of product k holds a pair of channels of the half j / 2, in the row j % 2.
      const auto each = [&](auto change) {
#pragma unroll
        for (int i = 0; i < 16 * kTilesM; ++i) {
          uint32_t& x = a[i / 4][i % 4];
          x = change(x, i / 4 / kTilesM * 2 + i % 4 / 2, i / 4 % kTilesM * 2 + i % 2);
        }
      };
      const auto each_affine = [&](auto round) {
        each([&](uint32_t x, int octet, int) {
          const float4 affine = shared.affine[copy * 32 + octet * 4 + lane % 4];
          const float2 in = unpack_pair<T>(x);
          return round(in.x * affine.x + affine.z, in.y * affine.y + affine.w);
        });
      };
      if (kGates && p.gated)
        each([&](uint32_t x, int octet, int row) {
          return multiply_pairs<T>(
              x, *reinterpret_cast<const uint32_t*>(stage + gates[row] + octet * 16));
        });
      else if (!(kKnows & knows::kRare) || p.input_clamp.is_relu())
        each_affine([](float x, float y) { return pack_relu_pair<T>(x, y); });
      else
        each_affine([&](float x, float y) { return pack_clamped_pair<T>(p.input_clamp, x, y); });
      pin_registers(a);
      read = shared.input_empty + input.stage;
      input.advance(p.input_stages);
    };
    // Starts the products of one copy, and transforms the next one while they run.
    const auto step = [&](int copy, uint32_t (&a)[4 * kTilesM][4],
                          uint32_t (&next)[4 * kTilesM][4]) {
      const uint32_t b = weights_at(weight.stage);
      await_weights();
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4 * kTilesM; ++i)
        Mma::from_registers(sums[i % kTilesM], a[i], tile_descriptor(128) | (b + i / kTilesM * 2));
      cute::warpgroup_commit_batch();
      // No sooner: an arrival can overtake loads that still queue for shared memory, and so can the
      // copy that it allows. These products have waited for them.
      release(read);
      const bool more = copy + 1 < share.end;
      if (more)
        transform(copy + 1, next);
      else
        issued();
      cute::warpgroup_wait<0>();
      pin_registers(a);
      release(shared.weight_empty + weight.stage);
      weight.advance(p.weight_stages);
      return more;
    };
    uint32_t even[4 * kTilesM][4], odd[4 * kTilesM][4];
    pin_registers(sums);
    transform(share.begin, even);
#pragma unroll 1
    for (int copy = share.begin; step(copy, even, odd) && step(copy + 1, odd, even);) copy += 2;
    pin_registers(sums);
  }
};

}  // namespace onnxfuse::sm90

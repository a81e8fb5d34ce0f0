// A consumer warpgroup's way through the two rings of Hopper's implicit-GEMM kernels.
#pragma once

#include "kernels/device/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/shares.cuh"

namespace onnxfuse::sm90 {

struct Consumer {
  const Rings& rings;
  const Shared& shared;
  RingPosition input, weight;
  // The empty barriers of the stages that the products in flight read, or else the spare one.
  Barrier *held_input = shared.spare, *held_weight = shared.spare;
  bool input_ready = false, weight_ready = false;  // the next stages are known to be full

  // Two consumers that take alternate tiles start their products in the tiles' order.
  __device__ __forceinline__ void await_turn(int consumer, int turn) const {
    shared.turn[consumer].wait((turn & 1) ^ (consumer == 0));
  }

  __device__ __forceinline__ void pass_turn(int consumer) const {
    release(shared.turn + (consumer ^ 1));
  }

  __device__ __forceinline__ void await_input() const {
    if (!input_ready) shared.input_full[input.stage].wait(input.phase);
  }

  // Follows the last step that reads a stage.
  __device__ __forceinline__ void next_input() {
    held_input = shared.input_empty + input.stage;
    input.advance(rings.input_stages);
    input_ready = shared.input_full[input.stage].test_wait(input.phase);
  }

  // In units of 16 bytes, as descriptors count.
  __device__ __forceinline__ uint32_t weights_at(int stage) const {
    return cute::cast_smem_ptr_to_uint(shared.weights) / 16 +
           stage * (rings.weight_stage_bytes >> 4);
  }

  // Multiplies the next stage of weights, at `b`, by each block m of 64 rows, whose descriptor has
  // the halves `layout` and `a + block_offset(m)`.
  template <class Mma, int kProducts, class Sum, int kTilesM, int kCount, class BlockOffset,
            class Advance>
  __device__ __forceinline__ void multiply_step(Sum (&sums)[kTilesM][kCount], uint32_t layout,
                                                uint32_t a, uint32_t b, BlockOffset block_offset,
                                                Advance advance) {
    const auto product = [&](int k) {
#pragma unroll
      for (int m = 0; m < kTilesM; ++m)
        Mma::from_shared(sums[m], uint64_t{layout} << 32 | (a + block_offset(m) + 2 * k),
                         uint64_t{rings.descriptor} << 32 | (b + 2 * k));
    };
    step<kProducts>(product, advance);
  }

  // The same for any products of that stage, `issue(k)`.
  //
  // The tensor cores queue only a product or two. So the work between one step and the next is done
  // in pieces, each in the shadow of one of this step's products, and the last piece is `advance`.
  template <int kProducts, class Issue, class Advance>
  __device__ __forceinline__ void step(Issue issue, Advance advance) {
    const auto product = [&](int k) {
      if (k < kProducts) issue(k);
    };
    if (!weight_ready) await_weights();
    cute::warpgroup_arrive();
    product(0);
    Barrier* const used = shared.weight_empty + weight.stage;
    weight.advance(rings.weight_stages);
    weight_ready = shared.weight_full[weight.stage].test_wait(weight_phase());
    product(1);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    release_held();
    held_weight = used;
    if (kProducts > 2) cute::warpgroup_arrive();
    product(2);
    advance();
    product(3);
    if (kProducts > 2) cute::warpgroup_commit_batch();
  }

  // Waits for a tile's last products.
  template <class Sums> __device__ __forceinline__ void drain(Sums& sums) {
    cute::warpgroup_wait<0>();
    pin_registers(sums);
    release_held();
    held_input = held_weight = shared.spare, input_ready = weight_ready = false;
  }

  // Resident weights stay in their first phase, and releasing them has no effect.
  __device__ __forceinline__ int weight_phase() const {
    return weight.phase & ~rings.resident_weights;
  }

  __device__ __forceinline__ void await_weights() const {
    shared.weight_full[weight.stage].wait(weight_phase());
  }

  static __device__ __forceinline__ void release(Barrier* empty) {
    if (threadIdx.x % 32 == 0) empty->arrive();
  }

  __device__ __forceinline__ void release_held() const {
    release(held_input), release(held_weight);
  }
};

}  // namespace onnxfuse::sm90

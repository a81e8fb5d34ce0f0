// The projection of a block's planes, and the sum over the cluster.
//
// A warp has the same pixels and filters in every block. Its runs are dealt to the blocks in turn,
// and each block adds up the parts of its own in the order of their ranks.
#pragma once

#include "kernels/device/sm90/wgmma.cuh"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/epilogue/runs.cuh"
#include "kernels/sample/sm90/share.cuh"

namespace onnxfuse::sm90_sample {

template <class T, int kProducts, Repertoire kKnows> class Projection {
  using Layout = Accumulator<T, 1, kFilters>;
  static constexpr int kOwnAtOnce = ceil_div(2 * kProducts, 3);

 public:
  __device__ __forceinline__ Projection(const Params& p, const Share& share)
      : p_(p), share_(share), split_(p.split.value()) {
    int part = share.group;
    first_row_ = p.row_blocks.peel(part) * 64 + share.warp % 4 * 16;
    first_product_ = part * p.job_products;
    products_ = max(min(p.job_products, p.filter_groups - first_product_), 0);
    int turn = share.warp;
    first_owner_ = p.split.peel(turn);
  }

  __device__ __forceinline__ void multiply() {
    if (!products_) return;
    barrier_at(share_.header().projection_full).wait(0);
    constexpr int kWeightsStep = kFilters * kRowBytes / 16;
    const int lane = share_.lane;
    const char* planes = share_.memory + p_.planes_offset + lane / 16 * p_.plane_bytes +
                         (first_row_ + lane % 16) * 16;
    const uint32_t* gates = share_.at<uint32_t>(p_.vector_offset) + lane % 4;
    uint32_t weights =
        shared_address(share_.memory + p_.input_offset) / 16 + first_product_ * kWeightsStep;
    pin_registers(sums_);
#pragma unroll 1
    for (int group = 0; group < share_.groups; ++group) {
      uint32_t a[4][4];
#pragma unroll
      for (int k = 0; k < 4; ++k, planes += 2 * p_.plane_bytes) load_matrices(planes, a[k]);
      if (has_gate<kKnows>(p_)) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          a[i / 4][i % 4] = multiply_pairs<T>(a[i / 4][i % 4], gates[i / 2 * 4]);
      }
      pin_registers(a);
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        if (product >= products_) break;
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k)
          Wgmma<T, kFilters>::from_registers(
              sums_[product], a[k],
              tile_descriptor(kRowBytes) | (weights + product * kWeightsStep + 2 * k));
        cute::warpgroup_commit_batch();
      }
      cute::warpgroup_wait<0>();
      pin_registers(a), pin_registers(sums_);
      gates += kGroup / 2, weights += p_.filter_groups * kWeightsStep;
    }
  }

  // The inbox has been opened, once this block had no more use for its shared memory.
  __device__ __forceinline__ void add_up(const Inbox& inbox) {
    const int first_own = share_.rank - first_owner_ + (share_.rank < first_owner_ ? split_ : 0);
    const int runs = first_row_ < p_.output_area ? 2 * products_ : 0;
    const int rows = p_.output_area - first_row_;
    int lanes = 0;
#pragma unroll 1
    for (int run = first_own; run < runs; run += split_)
      lanes += 4 * min(max(rows - run % 2 * 8, 0), 8);
    if (share_.lane == 0) inbox.expect(lanes * (split_ - 1) * (kRunsBytes / 32));
    inbox.await_open();
    send(inbox, runs);

    const char* parts = places();
#pragma unroll 1
    for (int run = first_own; run < runs;) {
      Runs<T, 1, kKnows> own[kOwnAtOnce];
      Vector<float, 8> biases[kOwnAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kOwnAtOnce; ++i) {
        const int at = run + i * split_;
        own[i] = {{at < runs ? pixel_of(at) : -1}, filter_of(at)};
        own[i].load_residuals(p_.out);
        if (p_.out.bias && own[i].pixels[0] >= 0)
          biases[i] = Vector<float, 8>::load(p_.out.bias + own[i].filter);
      }
      inbox.await_delivery();
#pragma unroll 1
      for (int left = kOwnAtOnce; left > 0 && run < runs; --left, run += split_) {
#pragma unroll 1
        for (int rank = 0; rank < split_; ++rank, parts += kRunsBytes) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto part = Vector<float, 4>::load(
                reinterpret_cast<const float*>(parts + half * kRunHalfBytes));
#pragma unroll
            for (int i = 0; i < 4; ++i) biases[0].words[4 * half + i] += part[i];
          }
        }
        own[0].store(p_.out, [&](int, int i) { return biases[0][i]; });
#pragma unroll
        for (int i = 1; i < kOwnAtOnce; ++i) own[i - 1] = own[i], biases[i - 1] = biases[i];
      }
    }
  }

 private:
  // Run r is row r % 2 of product r / 2.
  __device__ __forceinline__ int filter_of(int run) const {
    return (first_product_ + run / 2) * kFilters + share_.lane % 4 * 8;
  }

  // -1 if the lane has no such run.
  __device__ __forceinline__ int pixel_of(int run) const {
    const int row = first_row_ + run % 2 * 8 + share_.lane / 4;
    const bool exists = row < p_.output_area && filter_of(run) < p_.out.filters;
    return exists ? share_.sample * p_.output_area + row : -1;
  }

  // The parts of the warp's own runs lie by [run, rank].
  __device__ __forceinline__ char* places() const {
    return share_.memory + p_.planes_offset + share_.warp * p_.runs_per_warp * split_ * kRunsBytes +
           share_.lane * 16;
  }

  __device__ __forceinline__ void send(const Inbox& inbox, int runs) const {
    int owner = first_owner_;
#pragma unroll
    for (int run = 0; run < 2 * kProducts; ++run, owner = owner + 1 < split_ ? owner + 1 : 0) {
      if (run >= runs) break;
      char* const to = places() + (p_.split.divide(run) * split_ + share_.rank) * kRunsBytes;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          values[i] = sums_[run / 2][Layout::index_of(run % 2, 0, 4 * half + i)];
        float* const place = reinterpret_cast<float*>(to + half * kRunHalfBytes);
        if (owner == share_.rank)
          Vector<float, 4>::from_floats(values).store(place);
        else
          inbox.send(owner, place, values,
                     first_row_ + run % 2 * 8 + share_.lane / 4 < p_.output_area);
      }
    }
  }

  const Params& p_;
  const Share& share_;
  const int split_;
  int first_row_, first_product_, products_, first_owner_;
  float sums_[kProducts][kFilters / 2] = {};
};

}  // namespace onnxfuse::sm90_sample

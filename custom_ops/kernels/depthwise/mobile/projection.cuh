// The projection of a mobile block's tile, from the filter's results in shared memory.
//
// A warp's job is a group of filters in one or two rows. In a cluster its sums are partial, and it
// sends each run to the block that owns it, which adds them up in the order of the slices.
#pragma once

#include "kernels/depthwise/mobile/copies.cuh"
#include "kernels/device/inbox.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/epilogue/runs.cuh"

namespace onnxfuse::mobile {

template <class T, int kRows, Repertoire kKnows> class Projection {
  static constexpr int kAtOnce = rows_at_once(kRows), kJobs = ceil_div(kRows, kAtOnce);
  using Sums = Accumulator<T, kAtOnce, kGroup>;

 public:
  __device__ __forceinline__ Projection(const Params& p, char* memory, int top, int chunks,
                                        int warp, int rank)
      : p_(p), memory_(memory), top_(top), chunks_(chunks), warp_(warp), rank_(rank) {}

  // All that needs none of the filter's results: the pixels, and the first residuals.
  __device__ __forceinline__ void prepare(const Origin& origin, bool splits) {
    if (!splits && warp_ >= p_.groups * kJobs) return;
    const int own = origin.output_column(p_.strips, threadIdx.x % 16);
#pragma unroll
    for (int i = 0; i < 2; ++i) columns_[i] = __shfl_sync(~0u, own, threadIdx.x % 32 / 4 * 2 + i);
    if (!splits) return load_job(warp_);
    load_run(first_run());
    int lanes = 0;
#pragma unroll 1
    for (int run = first_run(); run < all_runs(); run += run_step())
      lanes += __popc(__ballot_sync(~0u, pixel_at(run) >= 0));
    expected_ = lanes * p_.split.value() * (kRunsBytes / 32);
  }

  __device__ __forceinline__ void run_alone() {
#pragma unroll 1
    for (unsigned job = warp_; job < p_.groups * kJobs; job += blockDim.x / 32) {
      if (job != warp_) load_job(job);
      Sums tile;
      multiply(tile, job / kJobs, job % kJobs * kAtOnce);
      runs_.store(p_.out, [&](int run, int i) { return tile.at(run, 0, i); });
    }
  }

  // The inbox has been opened.
  __device__ __forceinline__ void run_in_cluster(const Inbox& inbox) {
    const int split = p_.split.value();
    char* const places = memory_ + threadIdx.x % 32 * 16;
    if (threadIdx.x % 32 == 0) inbox.expect(expected_);
    if (warp_ >= p_.groups * kJobs) inbox.await_open();
#pragma unroll 1
    for (unsigned job = warp_; job < p_.groups * kJobs; job += blockDim.x / 32) {
      Sums tile;
      const int group = job / kJobs, row = job % kJobs * kAtOnce;
      int run = (group * kRows + row) * 2, owner = run - p_.split.divide(run) * split;
      multiply(tile, group, row);
      if (job == warp_) inbox.await_open();
#pragma unroll
      for (int i = 0; i < Sums::kRows; ++i, ++run, owner = owner + 1 < split ? owner + 1 : 0) {
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = tile.at(i, 0, j);
        char* const to = places + (run - owner + rank_) * kRunsBytes;
        const bool exists = pixel_of(group, row + i / 2, i % 2) >= 0;
        inbox.send(owner, to, values, exists);
        inbox.send(owner, to + kRunHalfBytes, values + 4, exists);
      }
    }
#pragma unroll 1
    for (int run = first_run(); run < all_runs(); run += run_step()) {
      if (run != first_run()) load_run(run);
      const Runs<T, 1, kKnows> own{{runs_.pixels[0]}, runs_.filter, {runs_.residuals[0]}};
      inbox.await_delivery();
      own.store_total(p_.out, places + (run - rank_) * kRunsBytes, split, kRunsBytes);
    }
  }

 private:
  static __device__ __forceinline__ int filter_of(int group) {
    return group * kGroup + threadIdx.x % 4 * 8;
  }

  // -1 if the lane has no such run.
  __device__ __forceinline__ int pixel_of(int group, int row, int column) const {
    const int top = column ? columns_[1] : columns_[0], y = top_ + row;
    const bool exists = top >= 0 && (kRows % kAtOnce == 0 || row < kRows) &&
                        y < p_.strips.output_height && filter_of(group) < p_.out.filters;
    return exists ? top + y * p_.strips.output_width : -1;
  }

  __device__ __forceinline__ void load_job(unsigned job) {
    runs_.filter = filter_of(job / kJobs);
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i)
      runs_.pixels[i] = pixel_of(job / kJobs, job % kJobs * kAtOnce + i / 2, i % 2);
    runs_.load_residuals(p_.out);
  }

  // In a cluster, runs count by [group, row, column], and are dealt to the blocks.
  __device__ __forceinline__ int all_runs() const { return p_.groups * 2 * kRows; }
  __device__ __forceinline__ int first_run() const { return warp_ * p_.split.value() + rank_; }
  __device__ __forceinline__ int run_step() const { return blockDim.x / 32 * p_.split.value(); }
  __device__ __forceinline__ int pixel_at(unsigned run) const {
    return pixel_of(run / (2 * kRows), run / 2 % kRows, run % 2);
  }

  __device__ __forceinline__ void load_run(unsigned run) {
    Runs<T, 1, kKnows> own{{pixel_at(run)}, filter_of(run / (2 * kRows))};
    own.load_residuals(p_.out);
    runs_.pixels[0] = own.pixels[0], runs_.filter = own.filter;
    runs_.residuals[0] = own.residuals[0];
  }

  __device__ __forceinline__ void multiply(Sums& tile, int group, int row) const {
    const int lane = threadIdx.x % 32, pitch = p_.project.pitch;
    const char* pixels = memory_ + p_.filtered_offset + row * 2 * kLineBytes + lane * 16;
    const char* weights = memory_ + p_.project.weights_offset + (lane & 8) * 2 +
                          (group * kGroup + lane / 16 * 8 + lane % 8) * pitch;
    // One row has too few products to hide their latency, so alternate chunks have their own sums.
    constexpr int kChains = 2 / kAtOnce;
    float others[16] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto bias = first_sums(p_.project, memory_, group * kGroup + i * 8, lane);
#pragma unroll
      for (int j = 0; j < 4 * kAtOnce; ++j) tile.sums[j / 4][i * 4 + j % 4] = bias[j % 4];
    }
    const auto add_product = [&](int chain) {
      uint32_t a[kAtOnce][4], b[2][4];
      load_matrices(weights, b[0]), load_matrices(weights + 16 * pitch, b[1]);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) load_matrices(pixels + i * 2 * kLineBytes, a[i]);
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        const uint32_t* const pair = b[i % 4 / 2] + i % 2 * 2;
        mma<T>((chain % kChains ? others : tile.sums[i / 4]) + i % 4 * 4, a[i / 4], pair[0],
               pair[1]);
      }
      weights += 32, pixels += kRows * 2 * kLineBytes;
    };
    add_product(0);  // apart from the loop, it reads the biases without a copy of them
    int left = chunks_ - 1;
#pragma unroll 1
    for (; left >= 2 * kChains; left -= 2 * kChains) {
#pragma unroll
      for (int i = 0; i < 2 * kChains; ++i) add_product(i + 1);
    }
    if (kChains > 1 && left & 2) add_product(1), add_product(0);
    if (left & 1) add_product(1);
    if constexpr (kChains > 1) {
#pragma unroll
      for (int i = 0; i < 16; ++i) tile.sums[0][i] += others[i];
    }
  }

  const Params& p_;
  char* memory_;
  int columns_[2] = {};  // as Origin::output_column()
  int top_, chunks_, warp_, rank_;
  int expected_ = 0;                     // bytes, for this warp's runs
  Runs<T, Sums::kRows, kKnows> runs_{};  // in a cluster, only the first
};

}  // namespace onnxfuse::mobile

// Copies from global to shared memory: by cp.async, or on Turing through registers.
#pragma once

#include <cstdint>

#include "kernels/device/architecture.cuh"

namespace onnxfuse {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// 16 bytes, or zeros if the source does not exist.
__device__ __forceinline__ uint4 load_or_zeros(const void* from, bool exists) {
  uint4 unit{};
  asm volatile(
      "{ .reg .pred exists; setp.ne.u32 exists, %5, 0;"
      "@exists ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(unit.x), "+r"(unit.y), "+r"(unit.z), "+r"(unit.w)
      : "l"(from), "r"(int(exists)));
  return unit;
}

// Starts copying the same to shared memory. On Turing it waits for the load, so several belong in
// copy_each() or a CopyBatch.
__device__ __forceinline__ void copy_or_clear(void* to, const void* from, bool exists) {
  if constexpr (kTuring)
    *static_cast<uint4*>(to) = load_or_zeros(from, exists);
  else
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(shared_address(to)),
        "l"(from), "r"(int(exists)));
}

// The same for 4 bytes, from Ampere on.
__device__ __forceinline__ void copy_or_clear_word(void* to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "cp.async.ca.shared.global.L2::128B [%0], [%1], 4, absent; }" ::"r"(shared_address(to)),
      "l"(from), "r"(int(exists)));
}

// And for 16 bytes that every warp reads. Past L1, they would all queue for the same lines of L2.
__device__ __forceinline__ void copy_or_clear_common(void* to, const void* from, bool exists) {
  if constexpr (kTuring)
    copy_or_clear(to, from, exists);
  else
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
        "cp.async.ca.shared.global [%0], [%1], 16, absent; }" ::"r"(shared_address(to)),
        "l"(from), "r"(int(exists)));
}

// Ends a group of copies.
__device__ __forceinline__ void commit_copies() {
  if constexpr (!kTuring) asm volatile("cp.async.commit_group;");
}

// Waits, if `wanted`, until at most kPending groups of copies are under way.
template <int kPending> __device__ __forceinline__ void await_copies(bool wanted = true) {
  if constexpr (!kTuring)
    asm volatile(
        "{ .reg .pred waits; setp.ne.u32 waits, %0, 0; @waits cp.async.wait_group %1; }" ::"r"(
            int(wanted)),
        "n"(kPending));
}

// Waits for every copy of all the block's threads.
__device__ __forceinline__ void finish_copies() {
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

// Of 16 bytes.
struct Copy {
  void* to;
  const void* from;
  bool exists = true;  // or else the target is cleared
};

// Copies that are under way together. On Turing they wait in registers until each is landed, which
// elsewhere does nothing.
template <int kCount> class CopyBatch {
 public:
  __device__ __forceinline__ void start(int i, const Copy& copy) {
    if constexpr (kTuring)
      held_[i] = load_or_zeros(copy.from, copy.exists);
    else
      copy_or_clear(copy.to, copy.from, copy.exists);
  }

  __device__ __forceinline__ void land(int i, void* to) const {
    if constexpr (kTuring) *static_cast<uint4*>(to) = held_[i];
  }

 private:
  uint4 held_[kCount];
};

// Starts `column_at(i)(row)` for kRows rows of each column i from `first` to `end`, `step` apart.
// Turing has kAtOnce columns under way together, and also describes those past the end.
template <int kRows, int kAtOnce, class ColumnAt>
__device__ __forceinline__ void copy_columns(int first, int end, int step, ColumnAt column_at) {
  constexpr int kColumns = kTuring ? kAtOnce : 1;
#pragma unroll 1
  for (; first < end; first += kColumns * step) {
    const auto wanted = [&](int i) { return i == 0 || first + i * step < end; };
    CopyBatch<kColumns * kRows> batch;
    void* targets[kColumns * kRows];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      auto row_at = column_at(first + i * step);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Copy copy = row_at(row);
        batch.start(i * kRows + row, {copy.to, copy.from, copy.exists && wanted(i)});
        targets[i * kRows + row] = copy.to;
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns * kRows; ++i)
      if (wanted(i / kRows)) batch.land(i, targets[i]);
  }
}

// The same for single copies, `copy_at(i)`.
template <int kAtOnce, class CopyAt>
__device__ __forceinline__ void copy_each(int first, int end, int step, CopyAt copy_at) {
  copy_columns<1, kAtOnce>(first, end, step,
                           [&](int i) { return [copy = copy_at(i)](int) { return copy; }; });
}

}  // namespace onnxfuse

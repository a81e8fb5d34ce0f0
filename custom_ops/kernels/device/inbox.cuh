// Stores into the shared memory of a cluster's other blocks, which count the bytes that arrive.
//
// That takes one trip, where a barrier that orders memory takes several. Portable kernels may use
// it: before Hopper there are no clusters, and none of this is reached.
#pragma once

#include "kernels/device/copies.cuh"

#if __CUDA_ARCH__ >= 900
#define ONNXFUSE_IN_CLUSTER(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define ONNXFUSE_IN_CLUSTER(...)
#endif

namespace onnxfuse {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;
#else
inline constexpr bool kHasClusters = false;
#endif

class Inbox {
 public:
  // `counter` is eight bytes of shared memory, at the same place in every block.
  __device__ __forceinline__ explicit Inbox(void* counter) : counter_(shared_address(counter)) {}

  // By one thread. The one delivery needs this many calls of expect().
  __device__ __forceinline__ void create(int expectations) const {
    ONNXFUSE_IN_CLUSTER(
        "mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(counter_),
        "r"(expectations));
  }

  // Every thread says that its block may be written to, and waits for all the others to say so
  // before it sends anything.
  __device__ __forceinline__ void open() const {
    ONNXFUSE_IN_CLUSTER("barrier.cluster.arrive.relaxed;" ::);
  }
  __device__ __forceinline__ void await_open() const {
    ONNXFUSE_IN_CLUSTER("barrier.cluster.wait;" ::);
  }

  __device__ __forceinline__ void expect(int bytes) const {
    ONNXFUSE_IN_CLUSTER("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(counter_),
                        "r"(bytes));
  }

  // Stores four values at the place in block `rank` that `to` has in this one.
  __device__ __forceinline__ void send(int rank, void* to, const float* values,
                                       bool wanted = true) const {
    [[maybe_unused]] const uint32_t target = in_block(rank, shared_address(to)),
                                    counter = in_block(rank, counter_);
    ONNXFUSE_IN_CLUSTER(
        "{ .reg .pred sends; setp.ne.u32 sends, %6, 0;"
        "@sends st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%2, %3, %4, %5}, [%1]; }" ::"r"(target),
        "r"(counter), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
        "r"(int(wanted)));
  }

  __device__ __forceinline__ void await_delivery() const {
    ONNXFUSE_IN_CLUSTER(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
        "@!done bra again; }" ::"r"(counter_));
  }

 private:
  static __device__ __forceinline__ uint32_t in_block(int rank, uint32_t address) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
    return address;
  }

  uint32_t counter_;
};

}  // namespace onnxfuse

#undef ONNXFUSE_IN_CLUSTER

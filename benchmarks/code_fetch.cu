// What a kernel pays to fetch its own code, by what ran before it. It needs Hopper:
//
//     nvcc -O3 -std=c++20 -arch=sm_90 benchmarks/code_fetch.cu -o code_fetch && ./code_fetch
//
// Each cell is the median clocks of a block's first pass through its code, and of its second.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>

namespace {

constexpr int kBlocks = 132;

// Eight instructions of 16 bytes for each of kCount.
template <int kCount> __device__ __forceinline__ void work(float (&sums)[8], float x) {
#pragma unroll
  for (int i = 0; i < 8 * kCount; ++i)
    asm volatile("fma.rn.f32 %0, %0, %1, %1;" : "+f"(sums[i % 8]) : "f"(x));
}

// Each hop runs some code, and jumps over more. kCopy tells equal kernels apart.
template <int kHops, int kRun, int kSkip, int kCopy>
__global__ void hop(int* clocks, float x, unsigned long long taken) {
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
  float sums[8] = {x, x + 1, x + 2, x + 3, x + 4, x + 5, x + 6, x + kCopy};
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    const unsigned start = clock();
#pragma unroll
    for (int i = 0; i < kHops; ++i) {
      work<kRun>(sums, x);
      if (kSkip && (taken >> i & 1)) work<kSkip>(sums, x);
    }
    const unsigned end = clock();
    if (threadIdx.x == 0) clocks[pass * kBlocks + blockIdx.x] = end - start;
    asm volatile("" : "+l"(taken));
  }
  float total = 0;
  for (float sum : sums) total += sum;
  if (total == 1.2345f) *clocks = 0;
}

using Kernel = void (*)(int*, float, unsigned long long);

void time_after(const char* name, std::initializer_list<Kernel> others, Kernel timed) {
  int *clocks, host[2 * kBlocks];
  cudaMalloc(&clocks, sizeof host);
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{kBlocks, 128, 0, cudaStreamPerThread, &dependent, 1};
  cudaStreamBeginCapture(config.stream, cudaStreamCaptureModeGlobal);
  for (int i = 0; i < 4; ++i) {
    for (Kernel other : others) cudaLaunchKernelEx(&config, other, clocks, 1.f, 0ull);
    cudaLaunchKernelEx(&config, timed, clocks, 1.f, 0ull);
  }
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamEndCapture(config.stream, &graph);
  cudaGraphInstantiate(&replay, graph);
  for (int i = 0; i < 2; ++i) cudaGraphLaunch(replay, config.stream);
  cudaStreamSynchronize(config.stream);
  cudaMemcpy(host, clocks, sizeof host, cudaMemcpyDeviceToHost);
  std::sort(host, host + kBlocks), std::sort(host + kBlocks, host + 2 * kBlocks);
  printf("  after %s %d/%d", name, host[kBlocks / 2], host[kBlocks + kBlocks / 2]);
}

template <int kHops, int kRun, int kSkip> void row() {
  const Kernel timed = hop<kHops, kRun, kSkip, 0>;
  printf("%d hops that run %d instructions and skip %d:", kHops, 8 * kRun, 8 * kSkip);
  time_after("itself", {}, timed);
  time_after("8 KB", {hop<1, 64, 0, 1>}, timed);
  time_after("48 KB", {hop<1, 384, 0, 1>}, timed);
  time_after("256 KB", {hop<1, 1024, 0, 1>, hop<1, 1024, 0, 2>}, timed);
  printf("  %s\n", cudaGetErrorName(cudaGetLastError()));
}

}  // namespace

int main() {
  row<1, 32, 0>(), row<1, 128, 0>(), row<1, 256, 0>(), row<1, 512, 0>(), row<1, 1024, 0>();
  row<16, 2, 16>(), row<16, 8, 16>(), row<16, 2, 48>(), row<32, 4, 4>();
}

#include "kernels/depthwise/gate.cuh"
#include "kernels/depthwise/sm90/excite.hpp"
#include "kernels/device/address.cuh"
#include "kernels/device/inbox.cuh"
#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"

namespace onnxfuse::sm90_excite {
namespace {

// Copies a matrix to `rows` by `runs` pieces of shared memory, with zeros past its own size.
template <class T, int kRun>
__device__ __forceinline__ void load_matrix(T* to, int rows, const Divisor& runs, const T* from,
                                            int pitch, int present_rows, int present_columns) {
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * runs.value(); i += kThreads) {
    int row = i;
    const int column = runs.peel(row) * kRun;
    T* target = to + i * kRun + row * kSkew;
    if (row >= present_rows || column >= present_columns)
      Vector<T, kRun>{}.store(target);
    else if constexpr (kRun == 1)
      *target = from[row * pitch + column];
    else
      __pipeline_memcpy_async(target, from + row * pitch + column, kRun * sizeof(T));
  }
}

// After the wait, the kernel's time is the length of one chain of instructions. So each of its
// steps works out its addresses beforehand, and these keep the compiler from putting that off.
__device__ __forceinline__ int settled(int value) { return __shfl_sync(~0u, value, threadIdx.x); }

template <class T> __device__ __forceinline__ T* settled(T* in_shared_memory) {
  return static_cast<T*>(
      __cvta_shared_to_generic(uint32_t(settled(int(shared_address(in_shared_memory))))));
}

// This block's part of the work, and the thread's place in it.
template <class T> struct Share {
  char* memory;
  int lane, warp, rank, first_channel, first_sample, samples;

  __device__ __forceinline__ Share(const Params& p, char* shared)
      : memory(shared),
        lane(threadIdx.x % 32),
        warp(__shfl_sync(~0u, threadIdx.x / 32, 0)),
        rank(blockIdx.x & ((1 << p.cluster_shift) - 1)),
        first_channel(rank * p.slice),
        first_sample((blockIdx.x >> p.cluster_shift) * p.samples),
        samples(min(p.samples, p.batch - first_sample)) {}

  template <class Element = T> __device__ __forceinline__ Element* at(int offset) const {
    return reinterpret_cast<Element*>(memory + offset);
  }
};

// Sixteen rows of a matrix times the samples' vectors, which repeat to fill the eight columns. Sum
// i is for row lane / 4 + i / 2 * 8 and column lane % 4 * 2 + i % 2.
template <class T> struct Product {
  const T *rows, *vectors;

  __device__ __forceinline__ Product(const Params& p, const T* first_row, const T* first_vector,
                                     int pitch) {
    const int lane = threadIdx.x % 32;
    rows = settled(first_row + lane % 16 * pitch + lane / 16 * 8);
    vectors = settled(first_vector + (lane & ((2 << p.pair_shift) - 1)) * pitch + lane / 8 * 8);
  }

  __device__ __forceinline__ void add_to(float (&sums)[4], int steps) const {
    const T *from = rows, *vector = vectors;
    float others[4] = {};
    const auto step = [&] {
      uint32_t a[2][4], b[4];
      load_matrices(vector, b), load_matrices(from, a[0]), load_matrices(from + 16, a[1]);
      mma<T>(sums, a[0], b[0], b[1]), mma<T>(others, a[1], b[2], b[3]);
      from += kStep, vector += kStep;
    };
    if (steps & 1) step();
#pragma unroll 1
    for (; steps > 1; steps -= 2) step(), step();
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += others[i];
  }
};

// A thread adds up four channels of one phase of the tiles. Channels past the last get zeros.
template <class T, class Source> class Means {
  static constexpr int kTilesAtOnce = tiles_at_once(sizeof(Source) == 2), kPhasesAtOnce = 8;

 public:
  __device__ __forceinline__ Means(const Params& p, const Share<T>& share) {
    int phase = threadIdx.x, sample = p.means.peel(phase);
    const int column = p.quads.peel(sample) * 4, channel = share.first_channel + column;
    const bool reads = phase < p.phases && sample < share.samples && channel < p.channels;
    const int64_t tile = int64_t{share.first_sample + sample} * p.tiles + phase;
    tiles_ = settled(reads ? ceil_div(p.tiles - phase, p.phases) : 0), phase_ = settled(phase);
    from_ = opaque_address(reinterpret_cast<const Source*>(p.sums) + tile * p.channels + channel);
    step_ = settled(p.phases * p.channels);
    to_ = settled(share.at(p.means_offset) + sample * (p.slice + kSkew) + column);
    part_ = settled(share.template at<float>(p.phases_offset) + 4 * threadIdx.x);
  }

  __device__ __forceinline__ void run(const Params& p) const {
    float sums[4] = {};
    const Source* from = from_;
#pragma unroll 1
    for (int left = tiles_; left > 0; left -= kTilesAtOnce, from += kTilesAtOnce * step_)
      add<Source, kTilesAtOnce>(sums, left, [&](int i) { return from + i * step_; });
    if (p.phases > 1) {
      if (phase_ < p.phases)
        *reinterpret_cast<float4*>(part_) = {sums[0], sums[1], sums[2], sums[3]};
      __syncthreads();
#pragma unroll 1
      for (int done = 1; phase_ == 0 && done < p.phases; done += kPhasesAtOnce)
        add<float, kPhasesAtOnce>(sums, p.phases - done,
                                  [&](int i) { return part_ + (done + i) * 4 * p.means.value(); });
    }
#pragma unroll
    for (float& sum : sums) sum *= p.inverse_area;
    if (phase_ == 0) Vector<T, 4>::from_floats(sums).store(to_);
  }

 private:
  template <class Element, int kCount, class AddressOf>
  static __device__ __forceinline__ void add(float (&sums)[4], int count, AddressOf address_of) {
    using Quad = Vector<Element, 4>;
    Quad parts[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      parts[i] = i == 0 || i < count ? Quad::load(address_of(i)) : Quad{};
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) sums[i % 4] += parts[i / 4][i % 4];
  }

  const Source* from_;
  T* to_;
  float* part_;
  int tiles_, phase_;
  unsigned step_;
};

// A warp's part of sixteen hidden sums goes to every block. Parts lie by [part, pair of samples,
// row], but with row r + 8 of sixteen beside row r. Lanes with the same sums share the sending.
template <class T> class Squeeze {
 public:
  __device__ __forceinline__ Squeeze(const Params& p, const Share<T>& share, int part, int row)
      : product_(p, share.at(0) + row * (p.slice + kSkew) + part * p.part_channels,
                 share.at(p.means_offset) + part * p.part_channels, p.slice + kSkew) {
    const int pair = share.lane % 4 & ((1 << p.pair_shift) - 1);
    const int line = ((share.rank * p.parts + part) << p.pair_shift) + pair;
    to_ = settled(share.template at<float>(p.parts_offset) + (line * p.depth + row) * 2 +
                  share.lane / 4 * 4);
    first_block_ = settled(share.lane % 4 >> p.pair_shift);
    steps_ = __shfl_sync(~0u, min(p.part_channels, p.slice - part * p.part_channels) / kStep, 0);
    rows_ = __shfl_sync(~0u, part < p.parts ? p.depth - row : 0, 0);
  }

  __device__ __forceinline__ void run(const Params& p, const Inbox& inbox) {
#pragma unroll 1
    for (; rows_ > 0; rows_ -= kWarps * 16) {
      float sums[4] = {};
      product_.add_to(sums, steps_);
      if (p.cluster_shift) {
#pragma unroll 1
        for (int block = 0; block < 1 << p.cluster_shift; block += 4 >> p.pair_shift)
          inbox.send(block + first_block_, to_, sums, block + first_block_ < 1 << p.cluster_shift);
      } else if (first_block_ == 0) {
        Vector<float, 4>::from_floats(sums).store(to_);
      }
      product_.rows += kWarps * 16 * (p.slice + kSkew), to_ += kWarps * 16 * 2;
    }
  }

 private:
  Product<T> product_;
  float* to_;
  int first_block_, steps_, rows_;
};

// A thread adds up the parts of one row of the hidden layer, in a fixed order, and activates it.
template <class T> class Hidden {
 public:
  __device__ __forceinline__ Hidden(const Params& p, const Share<T>& share) {
    const int row = threadIdx.x, place = (row & ~15) + row % 8 * 2 + row / 8 % 2;
    from_ = settled(share.template at<float2>(p.parts_offset) + place);
    bias_ = settled(share.template at<float>(p.bias_offset) + row);
    to_ = settled(share.at(p.hidden_offset) + row);
    samples_ = settled(row < p.depth ? share.samples : 0), exists_ = settled(row < p.hidden);
    parts_ = settled(p.parts << p.cluster_shift), step_ = settled(p.depth << p.pair_shift);
  }

  __device__ __forceinline__ void run(const Params& p) {
#pragma unroll 1
    for (; samples_ > 0; samples_ -= 2, from_ += p.depth, to_ += 2 * (p.depth + kSkew)) {
      float values[2] = {*bias_, *bias_};
      float2 shares[kMostParts];
#pragma unroll
      for (int i = 0; i < kMostParts; ++i)
        shares[i] = i == 0 || i < parts_ ? from_[i * step_] : float2{};
#pragma unroll
      for (const float2& share : shares) values[0] += share.x, values[1] += share.y;
      activate_hidden(p, values);
#pragma unroll
      for (int i = 0; i < 2; ++i) to_[i * (p.depth + kSkew)] = T(exists_ ? values[i] : 0);
    }
  }

 private:
  const float2* from_;
  const float* bias_;
  T* to_;
  int samples_, exists_, parts_, step_;
};

// A warp finishes sixteen of the block's outputs.
template <class T> class Excite {
 public:
  __device__ __forceinline__ Excite(const Params& p, const Share<T>& share)
      : product_(p, share.at(p.excite_offset) + share.warp * 16 * (p.depth + kSkew),
                 share.at(p.hidden_offset), p.depth + kSkew) {
    const int row = share.warp * 16 + share.lane / 4, sample = share.lane % 4 * 2;
    bias_ = settled(share.template at<float>(p.bias_offset) + p.depth + row);
    const int64_t first = int64_t{share.first_sample + sample} * p.channels + share.first_channel;
    to_ = const_cast<T*>(opaque_address(static_cast<T*>(p.gate) + first + row));
    samples_ = settled(share.samples - sample);
    rows_ = __shfl_sync(~0u, min(p.slice, p.channels - share.first_channel) - share.warp * 16, 0);
  }

  __device__ __forceinline__ void run(const Params& p) {
#pragma unroll 1
    for (; rows_ > 0; rows_ -= kWarps * 16) {
      float sums[4] = {bias_[0], bias_[0], bias_[8], bias_[8]};
      product_.add_to(sums, unsigned(p.depth) / kStep);
      activate_gate(p, sums);
      const T results[4] = {T(sums[0]), T(sums[1]), T(sums[2]), T(sums[3])};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (i % 2 < samples_ && i / 2 * 8 < rows_)
          (to_ + i % 2 * p.channels)[i / 2 * 8] = results[i];
      product_.rows += kWarps * 16 * (p.depth + kSkew), bias_ += kWarps * 16, to_ += kWarps * 16;
    }
  }

 private:
  Product<T> product_;
  const float* bias_;
  T* to_;
  int samples_, rows_;
};

// kRun elements of the second layer's weights move at once.
template <class T, int kRun, class Source = float>
__global__ __launch_bounds__(kThreads, 2) void excite(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  const Share<T> share(p, memory);
  const Inbox inbox(settled(memory + p.counter_offset));
  const int first = share.first_channel, channels = p.channels - first;
  release_next_kernel();
  if (p.cluster_shift) {
    if (threadIdx.x == 0) {
      inbox.create(1);
      inbox.expect(p.parts * p.depth * 8 << (p.cluster_shift + p.pair_shift));
    }
    inbox.open();
  }
  if (!p.constant_weights) wait_for_inputs();
  load_matrix<T, 8>(share.at(0), p.depth, p.squeeze_runs,
                    static_cast<const T*>(p.squeeze.weights) + first, p.channels, p.hidden,
                    channels);
  load_matrix<T, kRun>(share.at(p.excite_offset), p.slice, p.excite_runs,
                       static_cast<const T*>(p.excite.weights) + first * p.hidden, p.hidden,
                       channels, p.hidden);
  load_biases<kThreads>(p, share.template at<float>(p.bias_offset), first);
  commit_copies();
  int part = share.warp;
  const int row = p.row_warps.peel(part) * 16;
  Squeeze<T> squeeze(p, share, part, row);
  Hidden<T> hidden(p, share);
  Excite<T> excite(p, share);
  const Means<T, Source> means(p, share);
  if (p.cluster_shift) inbox.await_open();
  wait_for_inputs();

  means.run(p);
  await_copies<0>();
  __syncthreads();
  squeeze.run(p, inbox);
  p.cluster_shift ? inbox.await_delivery() : __syncthreads();
  hidden.run(p);
  __syncthreads();
  excite.run(p);
}

}  // namespace

Function function_for(DataType type, int run, bool reads_pixels) {
  if (reads_pixels)
    return run == 8   ? excite<__half, 8, __half>
           : run == 2 ? excite<__half, 2, __half>
                      : excite<__half, 1, __half>;
  return with_type(type, [&]<class T>(T) -> Function {
    if constexpr (sizeof(T) == 2)
      return run == 8 ? excite<T, 8> : run == 2 ? excite<T, 2> : excite<T, 1>;
    return nullptr;
  });
}

}  // namespace onnxfuse::sm90_excite

// Hopper's implicit GEMM on patches: a tile is a box of one sample's pixels, up to three axes deep.
//
// One copy of the patch with its margin serves every tap. A product's 64 rows are eight runs of
// eight pixels, whose distance in shared memory is a field of its descriptor, so a tap is only an
// offset. A transposed convolution is one phase for each output position modulo the stride, with
// that phase's taps. As no tile straddles two samples, a norm can be applied on the way in and
// gathered on the way out.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/device/mma.cuh"
#include "kernels/epilogue/moments.cuh"
#include "kernels/gemm/sm90/consumer.cuh"
#include "kernels/gemm/sm90/patch_feeds.cuh"
#include "kernels/memory/moments.cuh"

namespace onnxfuse::sm90::patch {

template <class T, int kTilesM, int kColumns, bool kStacks> struct Mainloop : Consumer {
  using Sums = float[kTilesM][kColumns / 2];

  const Params& p;
  const int first_block;  // of this warpgroup in the tile

  // Steps over an item that the other consumer takes.
  __device__ __forceinline__ void skip(int phase) {
    const auto distance = [](const Divisor& ring, int stages) {
      const int rest = ring.peel(stages);
      return RingPosition{rest, stages & 1};
    };
    const int taps = p.first_taps[phase + 1] - p.first_taps[phase];
    input.skip(distance(p.input_ring, p.chunks), p.input_stages);
    weight.skip(distance(p.weight_ring, (p.chunks - p.side_chunks) * taps + p.side_chunks),
                p.weight_stages);
  }

  // Starts every product of an item. A part of a chunk is filled up with zeros. Calls `last_box`
  // once the item's last box has come.
  template <class LastBox>
  __device__ __forceinline__ void multiply(Sums& sums, int phase, LastBox last_box) {
    const int begin = p.first_taps[phase], end = p.first_taps[phase + 1];
    int chunk = 0;
    const auto multiply_chunks = [&]<int kProducts>(int end_chunk) {
#pragma unroll 1
      for (; chunk < end_chunk; ++chunk) {
        await_input();
        if (chunk == p.chunks - 1) last_box();
        if constexpr (kStacks) {
          multiply_stacks<kProducts>(sums, end);
        } else {
          const bool side = chunk < p.side_chunks;
          multiply_box<kProducts>(sums, side ? end : begin, end + side);
        }
        next_input();
      }
    };
    pin_registers(sums);
    multiply_chunks.template operator()<4>(p.row_bytes < 128 ? 0
                                                             : p.chunks - (p.last_products < 3));
    multiply_chunks.template operator()<2>(p.chunks - (!kStacks && p.last_products < 2));
    if constexpr (!kStacks) multiply_chunks.template operator()<1>(p.chunks);
  }

  // Each step's addresses are ready before the step ahead of it ends.
  template <int kProducts>
  __device__ __forceinline__ void multiply_box(Sums& sums, int begin, int end) {
    const auto block_offset = [&](int m) { return m ? p.blocks[m].offset : 0; };
    uint32_t a = cute::cast_smem_ptr_to_uint(shared.inputs) / 16 + p.blocks[first_block].offset +
                 input.stage * (p.input_stage_bytes >> 4) + p.tap_steps[begin];
    uint32_t b = weights_at(weight.stage);
    int step = p.tap_steps[begin + 1];
#pragma unroll 1
    for (int tap = begin; tap < end; ++tap)
      multiply_step<Wgmma<T, kColumns>, kProducts>(
          sums, p.input_descriptor, a, b, block_offset, [&] {
            a += step, step = p.tap_steps[tap + 2];
            b = weights_at(weight.stage), held_input = shared.spare;
          });
  }

  // A narrow product takes longer to read its rows from shared memory than to multiply them. Here
  // the blocks are one pixel apart along an axis of three taps, which make one step. Block m reads
  // the rows m + r for its tap r, so those pass through registers, and are read once for all three.
  template <int kProducts> __device__ __forceinline__ void multiply_stacks(Sums& sums, int end) {
    using Rows = uint32_t[kTilesM + kStackTaps - 1][4];
    const int lane = threadIdx.x % 32, run = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
    int at = input.stage * p.input_stage_bytes + (run * p.run_pitch + lane % 8) * p.row_bytes +
             lane / 16 * 16;
    int from[kTilesM + kStackTaps - 1];
    const auto locate = [&] {
#pragma unroll
      for (int i = 0; i < kTilesM + kStackTaps - 1; ++i)
        from[i] = swizzled(at + i * p.blocks[1].offset * 16, p.row_bytes);
    };
    const auto load = [&](Rows& rows, int k) {
#pragma unroll
      for (int i = 0; i < kTilesM + kStackTaps - 1; ++i)
        load_matrices(shared.inputs + (from[i] ^ k * 32), rows[i]);
    };
    Rows rows[2];
    locate(), load(rows[0], 0);
#pragma unroll 1
    for (int tap = 0; tap < end; ++tap) {
      const uint32_t b = weights_at(weight.stage);
      // The last tap's look ahead is for nothing, and must stay in the box.
      const int step = tap + 1 < end ? p.tap_steps[tap + 1] : 0;
      if (!weight_ready) await_weights();
#pragma unroll
      for (int k = 0; k < kProducts; ++k) {
        const auto products = [&](int first, int last) {
          cute::warpgroup_arrive();
#pragma unroll
          for (int i = first; i < last; ++i) {
            const int m = i % kTilesM, r = i / kTilesM;
            Wgmma<T, kColumns>::from_registers(
                sums[m], rows[k % 2][m + r],
                uint64_t{p.descriptor} << 32 | (b + r * kColumns / 16 * p.row_bytes + 2 * k));
          }
          cute::warpgroup_commit_batch();
        };
        products(0, kTilesM);
        cute::warpgroup_wait<1>();
        if (k == kProducts - 1) at += step * 16, locate();
        load(rows[1 - k % 2], (k + 1) % kProducts);
        if (k == 0) {
          release_held();
          held_input = shared.spare, held_weight = shared.weight_empty + weight.stage;
          weight.advance(p.weight_stages);
          weight_ready = shared.weight_full[weight.stage].test_wait(weight_phase());
        }
        products(kTilesM, kStackTaps * kTilesM);
      }
    }
    __syncwarp();  // One lane will release the box for all.
  }
};

// The output pixels of a thread's rows, or -1. A warp holds two runs of eight rows in each block.
template <int kRows>
__device__ __forceinline__ void find_pixels(const Params& p, const Item& item, int first_block,
                                            int (&pixels)[kRows]) {
  const int run = threadIdx.x % 128 / 32 * 2;
  const int within[3] = {int(threadIdx.x % 32 / 4) + (p.in_line ? 8 * run : 0), run * p.run_step};
  int phase = item.phase, first[3];
#pragma unroll
  for (int i = 0; i < 3; ++i)
    first[i] =
        (item.origin[i] + p.blocks[first_block].origin[i] + within[i]) * p.strides[i].value() +
        p.strides[i].peel(phase);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int second[3] = {p.in_line ? 8 : 0, p.run_step};
    unsigned pixel = item.sample;
    bool exists = true;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const int ahead = (row / 2 ? p.blocks[row / 2].origin[i] : 0) + row % 2 * second[i];
      const int at = first[i] + ahead * p.strides[i].value();
      exists &= at < p.outputs[i], pixel = pixel * p.outputs[i] + at;
    }
    pixels[row] = exists ? int(pixel) : -1;
  }
}

// Joins the moments of a consumer's four warps, and writes them as one part. They pass through each
// warp's own slots for the residual, which are free between two tiles.
template <int kColumns, class Running, class Sums>
__device__ __forceinline__ void write_part(const Params& p, const Shared& shared, int warp,
                                           int first_filter, Running& running, const Sums& tile,
                                           PartialSums* part) {
  const auto entries_of = [&](int owner) {
    return reinterpret_cast<PartialSums*>(shared.residuals + owner * p.slot_bytes);
  };
  __syncwarp();
  running.flush(tile, entries_of(warp) - first_filter, 1);
  cutlass::arch::NamedBarrier::sync(128, 1 + warp / 4);
  if (const int column = threadIdx.x % 128;
      column < kColumns && first_filter + column < p.out.filters) {
    Moments whole;
#pragma unroll
    for (int i = 0; i < 4; ++i) whole.join(Moments::of(entries_of(warp / 4 * 4 + i)[column]));
    part[(first_filter + column) * p.parts] = whole.sums();
  }
  cutlass::arch::NamedBarrier::sync(128, 1 + warp / 4);
}

template <class T, int kTilesM, int kColumns, bool kStacks, Repertoire kKnows>
__device__ __forceinline__ void consume(const Params& p, const Shared& shared, int walker,
                                        int first_filter, int warp) {
  constexpr bool kIsWhole = kKnows & knows::kRare;
  using Sums = Accumulator<T, kTilesM, kColumns, kIsWhole>;
  auto* const slots =
      p.prefetches_residual
          ? reinterpret_cast<typename Sums::Run*>(shared.residuals + warp * p.slot_bytes) +
                threadIdx.x % 32
          : nullptr;
  const int consumer = warp / 4, step = p.consumers.value();
  const bool alternates = p.warpgroups == 2 && !p.partners;
  Mainloop<T, kTilesM, kColumns, kStacks> mainloop{
      {p, shared}, p, p.partners ? consumer * kTilesM : 0};
  RunningMoments<T, Sums> moments;
  if (!p.constant_weights) wait_for_inputs();

#pragma unroll 1
  for (int turn = 0, index = walker + (alternates ? consumer * p.walkers : 0); index < p.items;
       index += step, ++turn) {
    const Item item(p, index);
    Sums accumulator;
    accumulator.start(first_filter, p.out.filters, p.out.bias);
    find_pixels(p, item, mainloop.first_block, accumulator.pixels);
    if (turn == 0) wait_for_inputs();
    if (slots) accumulator.template prefetch_residual<kIsWhole>(p.out, slots);

    if (alternates) {
      if (index >= p.walkers) mainloop.skip(Item(p, index - p.walkers).phase);
      mainloop.await_turn(consumer, turn);
    }
    mainloop.multiply(accumulator.sums, item.phase, [&] {
      if (alternates && p.overlaps) mainloop.pass_turn(consumer);
    });
    if (alternates && !p.overlaps) mainloop.pass_turn(consumer);
    mainloop.drain(accumulator.sums);

    typename Sums::Words words;
    accumulator.template finish_common<kKnows>(p.out, slots, words);
    accumulator.store_words(p.out, words);
    if (!kIsWhole || !p.partials) continue;
    moments.add(accumulator, words);
    // A consumer's items of one sample are `step` apart, and the first of them numbers its part.
    int earlier_samples = index, place = p.items_per_sample.peel(earlier_samples);
    if (place + step < p.items_per_sample.value()) continue;
    const int part = (p.consumers.peel(place) << p.partners) + p.partners * consumer;
    write_part<kColumns>(p, shared, warp, first_filter, moments, accumulator,
                         p.partials + item.sample * p.parts * p.out.filters + part);
  }
}

// A block is its consumer warpgroups, a warp for inputs, one for weights, and those that transform.
template <class T, int kTilesM, int kColumns, bool kStacks, Repertoire kKnows,
          int kSums = kTilesM * kColumns / 2>
__global__ __launch_bounds__(most_threads(kSums, kStacks),
                             1) void conv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared(memory, p);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), consumer_warps = 4 * p.warpgroups;
  int walker = blockIdx.x;
  const int first_filter = p.filter_tiles.peel(walker) * kColumns;
  release_next_kernel();

  onnxfuse::start_barriers(
      shared.turn, shared.spare + p.input_stages, warp, [&](const Barrier* barrier) {
        const bool transformed = barrier >= shared.input_full && barrier < shared.weight_full;
        if (transformed && p.transform.warps) return 32 * p.transform.warps;
        return barrier > shared.spare ? 1 : shared.arrivals_at(barrier, p);
      });
  __syncthreads();

  if (warp >= consumer_warps) {
    if constexpr (trades_registers(kSums, kStacks)) cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp >= consumer_warps + 2) {
      if (kKnows & knows::kRare && p.transform.warps)
        transform_inputs<T, !trades_registers(kSums, kStacks)>(
            p, shared, walker, threadIdx.x - (consumer_warps + 2) * 32);
    } else if (cute::elect_one_sync()) {
      if (warp == consumer_warps)
        produce_inputs(p, shared, walker);
      else
        produce_weights<kStacks ? kStackTaps : 1>(p, shared, walker, first_filter / 8);
    }
  } else {
    if constexpr (trades_registers(kSums, kStacks)) cutlass::arch::warpgroup_reg_alloc<200>();
    consume<T, kTilesM, kColumns, kStacks, kKnows>(p, shared, walker, first_filter, warp);
  }
}

template <class T, int kRows, int kColumns, bool kStacks = false>
void add_tile(KernelTable& table) {
  add_variants(table, {kDataTypeOf<T>, kRows, kColumns}, kStacks, [](Repertoire needed) {
    return leanest<std::is_same_v<T, __half>, knows::kResidual | knows::kLeaky>(
        needed,
        [](auto known) { return conv<T, kRows / 64, kColumns, kStacks, decltype(known)::value>; });
  });
}

}  // namespace onnxfuse::sm90::patch

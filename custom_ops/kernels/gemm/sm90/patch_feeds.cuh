// The warps that feed the patch kernel's rings: one thread for the inputs, one for the weights, and
// those that apply the prologue and the padding to a box once, for all of its taps.
#pragma once

#include "kernels/device/launch.cuh"
#include "kernels/epilogue/common.cuh"
#include "kernels/gemm/sm90/patch_params.hpp"
#include "kernels/gemm/sm90/producers.cuh"

namespace onnxfuse::sm90::patch {

struct Item {
  int phase, origin[3], sample;

  __device__ __forceinline__ Item(const Params& p, int index)
      : sample(p.backwards ? p.items - 1 - index : index) {
    phase = p.phases.peel(sample);
#pragma unroll
    for (int i = 0; i < 3; ++i) origin[i] = p.patches[i].peel(sample) * p.patch[i];
  }
};

// With a transform, a box lands on a barrier of its own, and the transforming warps fill the stage.
__device__ __forceinline__ Barrier* landings(const Params& p, const Shared& shared) {
  return p.transform.warps ? shared.spare + 1 : shared.input_full;
}

__device__ __forceinline__ void produce_inputs(const Params& p, const Shared& shared, int walker) {
  cute::prefetch_tma_descriptor(&p.input);
  RingPosition ring{0, 1};
  for (int index = walker; index < p.items; index += p.walkers) {
    const Item item(p, index);
    if (index == walker) wait_for_inputs();
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk, ring.advance(p.input_stages)) {
      shared.input_empty[ring.stage].wait(ring.phase);
      Barrier& landed = landings(p, shared)[ring.stage];
      const bool side = chunk < p.side_chunks;
      landed.arrive_and_expect_tx(p.copy_bytes);
#pragma unroll 1
      for (int x = 0; x < p.boxes * p.box_width; x += p.box_width)
        cute::SM90_TMA_LOAD_5D::copy(
            side ? &p.side_input : &p.input, word_of(landed), kEvictNormal,
            shared.inputs + ring.stage * p.input_stage_bytes + x * p.row_bytes,
            (side ? chunk : chunk - p.side_chunks) * p.chunk_channels,
            item.origin[0] + p.lower[0] + x, item.origin[1] + p.lower[1],
            item.origin[2] + p.lower[2], item.sample);
    }
  }
}

template <int kTaps>
__device__ __forceinline__ void produce_weights(const Params& p, const Shared& shared, int walker,
                                                int first_run) {
  if (!p.constant_weights) wait_for_inputs();
  prefetch_share(p.prefetch);
  RingPosition ring{0, 1};
  for (int index = walker; index < p.items; index += p.walkers) {
    const int phase = Item(p, index).phase;
    const int begin = p.first_taps[phase], end = p.first_taps[phase + 1];
#pragma unroll 1
    for (int chunk = 0; chunk < p.side_chunks; ++chunk)
      load_weights(p, shared, ring, p.side_weights, p.weight_stage_bytes, chunk * p.chunk_channels,
                   first_run, 0);
#pragma unroll 1
    for (int channel = 0; channel < p.channels; channel += p.chunk_channels) {
#pragma unroll 1
      for (int tap = begin; tap < end; ++tap)
        load_weights<kTaps>(p, shared, ring, p.weights, p.weight_stage_bytes, channel, first_run,
                            p.tap_numbers[tap], p.stack_step);
    }
    if (p.resident_weights) break;
  }
}

// Replaces each pair of a thread's values by `round(i, x, y)`, after their scale and shift. Its
// runs are a multiple of 1024 bytes apart, which is the swizzle's period, so they hold the same
// channels. Beside the products, a load from shared memory takes hundreds of clocks: kBatch go
// together.
template <class T, int kBatch, class Round>
__device__ __forceinline__ void change_pairs(const Params& p, char* stage, int thread,
                                             const Vector<float, 8>& scale,
                                             const Vector<float, 8>& shift, Round round) {
  using Run = Vector<T, 8>;
  const int step = p.transform.warps * 32 * sizeof(Run);
#pragma unroll 1
  for (int first = swizzled(thread * sizeof(Run), p.row_bytes); first < p.copy_bytes;
       first += kBatch * step) {
    // Past the end, the first run is done again, which needs no branch.
    const auto place = [&](int i) -> Run& {
      return *reinterpret_cast<Run*>(stage +
                                     (first + i * step < p.copy_bytes ? first + i * step : first));
    };
    Run runs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) runs[i] = place(i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Run result;
#pragma unroll
      for (int j = 0; j < 8; j += 2)
        result.words[j / 2] = round(j, fmaf(runs[i][j], scale[j], shift[j]),
                                    fmaf(runs[i][j + 1], scale[j + 1], shift[j + 1]));
      place(i) = result;
    }
  }
}

template <class T, bool kSnakes>
__device__ __forceinline__ void change_values(const Params& p, char* stage, int thread, int channel,
                                              const Vector<float, 8>& scale,
                                              const Vector<float, 8>& shift) {
  using enum ActivationKind;
  const Transform& transform = p.transform;
  const ActivationKind kind = transform.activation.kind;
  const auto on_both = [](auto function) {
    return [=](int, float x, float y) { return pack_pair<T>(function(x), function(y)); };
  };
  if (kind == kSilu) {
    change_pairs<T, 4>(p, stage, thread, scale, shift,
                       on_both([](float x) { return common::silu<T>(x); }));
  } else if (kind == kLeakyRelu) {
    const float alpha = transform.activation.alpha;
    change_pairs<T, 4>(p, stage, thread, scale, shift,
                       on_both([=](float x) { return x < 0 ? alpha * x : x; }));
  } else if (kind == kGelu) {
    change_pairs<T, 2>(p, stage, thread, scale, shift,
                       on_both([](float x) { return common::gelu<T>(x); }));
  } else if (kSnakes && kind == kSnake) {
    const auto slope = Vector<float, 8>::load(transform.slope + channel);
    const auto frequency = Vector<float, 8>::load(transform.frequency + channel);
    change_pairs<T, 2>(p, stage, thread, scale, shift, [&](int i, float x, float y) {
      return pack_pair<T>(snake(x, slope[i], frequency[i]),
                          snake(y, slope[i + 1], frequency[i + 1]));
    });
  } else {
    change_pairs<T, 4>(p, stage, thread, scale, shift, [&](int, float x, float y) {
      return pack_clamped_pair<T>(transform.clamp, x, y);
    });
  }
}

// Gives each row outside the input its padding: zeros, or the row that it mirrors or repeats. One
// whose source is not in the box is read by no output.
__device__ __forceinline__ void mend_border(const Params& p, const Item& item, char* stage,
                                            int thread) {
  const Transform& transform = p.transform;
#pragma unroll 1
  for (int row = thread; row < transform.box_rows; row += transform.warps * 32) {
    int rest = row, source = row, pitch = 1;
    bool outside = false, copies = transform.pad_mode != PadMode::kZeros;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int corner = item.origin[i] + p.lower[i], size = transform.box[i].value();
      const int at = corner + (i < 2 ? transform.box[i].peel(rest) : rest);
      const int edge = min(max(at, 0), transform.inputs[i] - 1);
      const int from = transform.pad_mode == PadMode::kReflect ? 2 * edge - at : edge;
      outside |= at != edge;
      copies &= unsigned(from - corner) < size && unsigned(from) < transform.inputs[i];
      source += (from - at) * pitch, pitch *= size;
    }
    if (!outside) continue;
    const auto vector = [&](int of, int byte) -> uint4& {
      return *reinterpret_cast<uint4*>(stage + swizzled(of * p.row_bytes + byte, p.row_bytes));
    };
#pragma unroll 1
    for (int byte = 0; byte < p.row_bytes; byte += 16)
      vector(row, byte) = copies ? vector(source, byte) : uint4{};
  }
}

template <class T, bool kSnakes>
__device__ __forceinline__ void transform_inputs(const Params& p, const Shared& shared, int walker,
                                                 int thread) {
  const Transform& transform = p.transform;
  wait_for_inputs();
  RingPosition ring;
  for (int index = walker; index < p.items; index += p.walkers) {
    const Item item(p, index);
    bool on_border = false;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int corner = item.origin[i] + p.lower[i];
      on_border |= corner < 0 || corner + transform.box[i].value() > transform.inputs[i];
    }
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk, ring.advance(p.input_stages)) {
      const int channel =
          (chunk - p.side_chunks) * p.chunk_channels + (thread * 8 & (p.chunk_channels - 1));
      const bool side = chunk < p.side_chunks, exists = !side && channel < p.channels;
      const int64_t at = int64_t(item.sample) * transform.sample_pitch + channel;
      Vector<float, 8> scale{{1, 1, 1, 1, 1, 1, 1, 1}}, shift{};
      if (transform.scale && exists) scale = scale.load(transform.scale + at);
      if (transform.shift && exists) shift = shift.load(transform.shift + at);

      char* const stage = shared.inputs + ring.stage * p.input_stage_bytes;
      landings(p, shared)[ring.stage].wait(ring.phase);
      if (transform.changes_values && exists)
        change_values<T, kSnakes>(p, stage, thread, channel, scale, shift);
      if (transform.mends_border && on_border && !side) {
        __syncwarp();
        cutlass::arch::NamedBarrier::sync(transform.warps * 32, 0);
        mend_border(p, item, stage, thread);
      }
      cutlass::arch::fence_view_async_shared();
      // Each lane arrives itself, since racecheck does not see one lane arrive for its warp.
      shared.input_full[ring.stage].arrive();
    }
  }
}

}  // namespace onnxfuse::sm90::patch

// The two ends of an 8-bit tile: its sums start from zero, and leave as bytes or halves.
#pragma once

#include "kernels/device/bytes.cuh"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/epilogue/byte_stage.hpp"

namespace onnxfuse::quantized {

// border_row() of ops/bytes/borders.hpp.
__device__ __forceinline__ int border_row(const OutputStage& out, const ByteStage& stage,
                                          int pixel) {
  int row = 0, pitch = 1;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const ByteStage::Border& axis = stage.borders[i];
    const int at = out.extents[i].peel(pixel) * axis.stride;
    const auto taps = [&](int outside) {
      return axis.dilation.divide(max(outside, 0) + axis.dilation.value() - 1);
    };
    row += (taps(axis.pad - at) * axis.counts + taps(at + axis.overhang)) * pitch;
    pitch *= axis.counts * axis.counts;
  }
  return row;
}

template <class Sums>
__device__ __forceinline__ void add_borders(Sums& tile, const OutputStage& out,
                                            const ByteStage& stage) {
#pragma unroll
  for (int row = 0; row < Sums::kRows; ++row) {
    const int offset = border_row(out, stage, max(tile.pixels[row], 0)) * out.filters;
    if (offset == 0) continue;
#pragma unroll
    for (int chunk = 0; chunk < Sums::kChunks; ++chunk) {
      const int filter =
          min(tile.first_filter + chunk * Sums::kChunk, tile.end_filter - Sums::kRun);
      const auto bias = Vector<uint32_t, Sums::kRun>::load(stage.border_bias + offset + filter);
#pragma unroll
      for (int i = 0; i < Sums::kRun; ++i) tile.at(row, chunk, i) += bias.words[i];
    }
  }
}

// Accumulator::start(). The bias comes with the scales, where it costs no copies of registers.
template <class Sums>
__device__ __forceinline__ void start(Sums& tile, const OutputStage& out, const ByteStage& stage,
                                      int begin, int end) {
  tile.start(begin, end, nullptr);
  const int filter = begin + threadIdx.x % 16 * 16;
  if (filter < min(end, begin + Sums::kChunks * Sums::kChunk))
    asm volatile(
        "prefetch.global.L1 [%0];" ::"l"((threadIdx.x & 16 ? out.bias : stage.scales) + filter));
}

template <int N> __device__ __forceinline__ void clamp(const Clamp& bounds, float (&values)[N]) {
  if (bounds.low != -INFINITY) detail::map(values, [&](float x) { return fmaxf(x, bounds.low); });
  if (bounds.high != INFINITY) detail::map(values, [&](float x) { return fminf(x, bounds.high); });
}

// As one predicated instruction. The compiler would branch around each store, with its address.
template <int kWords>
__device__ __forceinline__ void store_if(bool wanted, char* to,
                                         const Vector<uint32_t, kWords>& run) {
  const uint32_t* w = run.words;
  if constexpr (kWords == 4)
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            int(wanted)),
        "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  else
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
            int(wanted)),
        "l"(to), "r"(w[0]), "r"(w[1]));
}

// `prefetched` is what Accumulator::prefetch_residual() was given. Runs of 8 bytes are too short
// for that, and are read here.
template <class Sums>
__device__ __forceinline__ void finish(Sums& tile, const OutputStage& out, const ByteStage& stage,
                                       const typename Sums::Run* prefetched) {
  constexpr int kRun = Sums::kRun, kRows = Sums::kRows, kChunks = Sums::kChunks;
  using Bytes = Vector<uint32_t, kRun / 4>;
  const auto filter_of = [&](int chunk) { return tile.first_filter + chunk * Sums::kChunk; };
  const auto exists = [&](int row, int chunk) {
    return tile.pixels[row] >= 0 && filter_of(chunk) < tile.end_filter;
  };
  const auto each_run = [&](auto visit) {
#pragma unroll
    for (int run = 0; run < kChunks * kRows; ++run) visit(run % kRows, run / kRows);
  };

  float values[kChunks * kRows * kRun];
  const auto run_at = [&](int row, int chunk) { return values + (chunk * kRows + row) * kRun; };
  if (stage.border_bias) add_borders(tile, out, stage);
  each_run([&](int row, int chunk) {
    const int filter = min(filter_of(chunk), tile.end_filter - kRun);
    const auto bias =
        Vector<uint32_t, kRun>::load(reinterpret_cast<const uint32_t*>(out.bias) + filter);
    const auto scales = Vector<float, kRun>::load(stage.scales + filter);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      run_at(row, chunk)[i] = float(int(tile.at(row, chunk, i) + bias.words[i])) * scales[i];
  });
  if (stage.kind != ActivationKind::kIdentity) {
    clamp(stage.before, values);
    common::bend<__half>(stage.kind, out.common.alpha, values, [] {});
  }
  if (out.residual) {
    clamp(stage.after, values);
    if (kRun == 16) __pipeline_wait_prior(0);
    each_run([&](int row, int chunk) {
      Bytes z{};
      if constexpr (kRun == 16)
        z = reinterpret_cast<const Bytes*>(prefetched)[(chunk * kRows + row) * 32];
      else if (exists(row, chunk))
        z = *reinterpret_cast<const Bytes*>(static_cast<const char*>(out.residual) +
                                            int64_t{tile.pixels[row]} * out.residual_pitch +
                                            filter_of(chunk));
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        run_at(row, chunk)[i] +=
            steps_of(stage.residual, z.words[i / 4], i % 4) * stage.residual.scale;
    });
  }
  clamp(stage.last, values);

  if (stage.stores_halves) {
    return each_run([&](int row, int chunk) {
      if (exists(row, chunk))
        Vector<__half, kRun>::from_floats(run_at(row, chunk))
            .store(output_at<__half>(out, tile.pixels[row], filter_of(chunk)));
    });
  }
  to_steps(stage.output, values);
  const auto bytes_of = [&](int row, int chunk) {
    const float* v = run_at(row, chunk);
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < kRun; i += 4)
      bytes.words[i / 4] = pack_bytes(v[i], v[i + 1], v[i + 2], v[i + 3]);
    return bytes;
  };
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    char* const to = output_at<char>(out, tile.pixels[row], tile.first_filter);
    const int count = tile.pixels[row] < 0 ? 0 : tile.end_filter - tile.first_filter;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk)
      store_if(chunk * Sums::kChunk < count, to + chunk * Sums::kChunk, bytes_of(row, chunk));
  }
}

}  // namespace onnxfuse::quantized

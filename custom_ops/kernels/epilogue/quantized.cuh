// The two ends of an 8-bit tile: its sums start from the int32 bias, and leave as bytes or halves.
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

// Accumulator::start(), once the pixels are known. One of the parts of a split sum `leads`.
template <class Sums>
__device__ __forceinline__ void start(Sums& tile, const OutputStage& out, const ByteStage& stage,
                                      int begin, int end, bool leads) {
  using Starts = Vector<uint32_t, Sums::kRun>;
  if (!stage.has_borders || !leads) return tile.start(begin, end, leads ? out.bias : nullptr);
  tile.first_filter = begin + threadIdx.x % 4 * Sums::kRun, tile.end_filter = end;
#pragma unroll
  for (int row = 0; row < Sums::kRows; ++row) {
    const uint32_t* from = reinterpret_cast<const uint32_t*>(out.bias) + tile.first_filter +
                           border_row(out, stage, max(tile.pixels[row], 0)) * out.filters;
#pragma unroll
    for (int chunk = 0; chunk < Sums::kChunks; ++chunk) {
      Starts starts{};
      if (tile.first_filter + chunk * Sums::kChunk < end)
        starts = Starts::load(from + chunk * Sums::kChunk);
#pragma unroll
      for (int i = 0; i < Sums::kRun; ++i) tile.at(row, chunk, i) = starts.words[i];
    }
  }
}

template <int N> __device__ __forceinline__ void clamp(const Clamp& bounds, float (&values)[N]) {
  if (bounds.low != -INFINITY) detail::map(values, [&](float x) { return fmaxf(x, bounds.low); });
  if (bounds.high != INFINITY) detail::map(values, [&](float x) { return fminf(x, bounds.high); });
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
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const auto scales =
        Vector<float, kRun>::load(stage.scales + min(filter_of(chunk), tile.end_filter - kRun));
#pragma unroll
    for (int i = 0; i < kRows * kRun; ++i)
      run_at(i / kRun, chunk)[i % kRun] =
          float(int(tile.at(i / kRun, chunk, i % kRun))) * scales[i % kRun];
  }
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
  each_run([&](int row, int chunk) {
    const float* v = run_at(row, chunk);
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < kRun; i += 4)
      bytes.words[i / 4] = pack_bytes(v[i], v[i + 1], v[i + 2], v[i + 3]);
    char* const to = output_at<char>(out, tile.pixels[row], tile.first_filter);
    if (exists(row, chunk)) *reinterpret_cast<Bytes*>(to + chunk * Sums::kChunk) = bytes;
  });
}

}  // namespace onnxfuse::quantized

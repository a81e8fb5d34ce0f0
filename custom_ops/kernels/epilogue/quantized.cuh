// The end of an 8-bit tile: its sums leave as bytes or halves.
#pragma once

#include "kernels/device/bytes.cuh"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/epilogue/byte_stage.hpp"

namespace onnxfuse::quantized {

// Of four neighbouring filters: what their sums still lack, and what makes steps of them.
struct Factors {
  Vector<uint32_t, 4> bias;
  Vector<float, 4> scales;
};

__device__ __forceinline__ Vector<float, 4> scales_at(const ByteStage& stage, const void* from) {
  auto scales = Vector<float, 4>::load(static_cast<const float*>(from));
#pragma unroll
  for (float& scale : scales.words) scale *= stage.of_sums.slope;
  return scales;
}

__device__ __forceinline__ Factors factors_at(const ByteStage& stage, int filter) {
  return {Vector<uint32_t, 4>::load(stage.bias + filter), scales_at(stage, stage.scales + filter)};
}

// A tile's factors are a function of a chunk, and of a quad of filters in the thread's run.
template <class Sums>
__device__ __forceinline__ auto global_factors(const Sums& tile, const ByteStage& stage) {
  return [&](int chunk, int quad) {
    const int run = min(tile.first_filter + chunk * Sums::kChunk, tile.end_filter - Sums::kRun);
    return factors_at(stage, run + 4 * quad);
  };
}

// Brings those of the filters from `begin` on into L1.
template <class Sums>
__device__ __forceinline__ void prefetch_factors(const Sums& tile, const ByteStage& stage,
                                                 int begin) {
  const int filter = begin + threadIdx.x % 16 * 16;
  const void* const from = threadIdx.x & 16 ? (const void*)stage.bias : stage.scales;
  if (filter < min(tile.end_filter, begin + Sums::kChunks * Sums::kChunk))
    asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const float*>(from) + filter));
}

// A copy of them in shared memory, where a load does not queue behind the stores of the tile
// before. The sums start from its biases, and its scales are multiplied once. Each chunk has its
// biases and then its scales, of which a quad of lanes reads 64 neighbouring bytes.
template <class Sums> struct SharedFactors {
  static constexpr int kRun = Sums::kRun, kUnits = 2 * Sums::kChunks * kRun;
  uint4* table;

  // Joins a warp's next group of copies.
  __device__ __forceinline__ void fetch(const ByteStage& stage, int begin, int end,
                                        bool biased = true) const {
    each_unit([&](unsigned unit, bool is_scale) {
      const int filter =
          begin + unit / (2 * kRun) * Sums::kChunk + unit % 4 * kRun + unit % kRun / 4 * 4;
      const void* const from = is_scale ? (const void*)stage.scales : stage.bias;
      copy_or_clear_common(table + unit, static_cast<const float*>(from) + filter,
                           filter < end && (is_scale || biased));
    });
  }

  // By the same warp, once its copies have landed.
  __device__ __forceinline__ void settle(const ByteStage& stage) const {
    each_unit([&](unsigned unit, bool is_scale) {
      if (is_scale) scales_at(stage, table + unit).store(reinterpret_cast<float*>(table + unit));
    });
  }

  // A pair is loaded straight into the first row's sums. The other rows copy it, since shared
  // memory's way to the registers is busier than the arithmetic.
  __device__ __forceinline__ void start(Sums& tile) const {
    const uint32_t first = shared_address(table + threadIdx.x % 4);
#pragma unroll
    for (int pair = 0; pair < Sums::kChunks * kRun / 2; ++pair) {
      const int chunk = 2 * pair / kRun, i = 2 * pair % kRun;
      uint32_t low, high;
      asm volatile("ld.volatile.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(low), "=r"(high)
                   : "r"(first + (2 * chunk * kRun + i / 4 * 4) * 16 + i % 4 * 4));
#pragma unroll
      for (int row = 0; row < Sums::kRows; ++row)
        tile.at(row, chunk, i) = low, tile.at(row, chunk, i + 1) = high;
    }
  }

  __device__ __forceinline__ Factors operator()(int chunk, int quad) const {
    const uint4* const at = table + threadIdx.x % 4 + (2 * chunk + 1) * kRun + 4 * quad;
    return {{}, *reinterpret_cast<const Vector<float, 4>*>(at)};
  }

 private:
  template <class Visit> __device__ __forceinline__ void each_unit(Visit visit) const {
#pragma unroll
    for (int first = 0; first < kUnits; first += 32)
      if (const unsigned unit = first + threadIdx.x % 32; kUnits >= 32 || unit < kUnits)
        visit(unit, unit / kRun % 2);
  }
};

// One axis's part of border_row() in ops/bytes/borders.hpp, for an output position.
__device__ __forceinline__ int border_index(const ByteStage::Border& axis, int position) {
  const auto taps = [&](int outside) {
    return axis.dilation.divide(max(outside, 0) + axis.dilation.value() - 1);
  };
  const int at = position * axis.stride;
  return taps(axis.pad - at) * axis.counts + taps(at + axis.overhang);
}

__device__ __forceinline__ int border_row(const OutputStage& out, const ByteStage& stage,
                                          int pixel) {
  int row = 0, pitch = 1;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    if (i == 0 && stage.borders[0].counts == 1) break;
    row += border_index(stage.borders[i], out.extents[i].peel(pixel)) * pitch;
    pitch *= stage.borders[i].counts * stage.borders[i].counts;
  }
  return row;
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

// `row_of(i)` is the row of border_B for the thread's row i.
template <class Sums, class RowOf>
__device__ __forceinline__ void add_borders(Sums& tile, const ByteStage& stage, int filters,
                                            RowOf row_of) {
#pragma unroll
  for (int row = 0; row < Sums::kRows; ++row) {
    const int offset = row_of(row) * filters;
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

inline constexpr int kAnyParts = -1;

// One chunk of a thread's sums on their way out. With kParts it is straight code for just those.
template <class Sums, int kParts = kAnyParts> class Results {
  static constexpr int kRun = Sums::kRun, kRows = Sums::kRows;
  using enum ByteStage::Part;

 public:
  using Bytes = Vector<uint32_t, kRun / 4>;

  template <class FactorsOf>
  __device__ __forceinline__ Results(Sums& tile, const ByteStage& stage, int chunk,
                                     const FactorsOf& factors_of)
      : tile_(tile), stage_(stage), chunk_(chunk) {
#pragma unroll
    for (int first = 0; first < kRun; first += 4) {
      const auto [bias, scales] = factors_of(chunk, first / 4);
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        const int sum = tile.at(i / 4, chunk, first + i % 4) + bias.words[i % 4];
        values_[i / 4 * kRun + first + i % 4] =
            fmaf(float(sum), scales[i % 4], stage.of_sums.offset);
      }
    }
  }

  __device__ __forceinline__ bool has(int part) const {
    return (kParts == kAnyParts ? stage_.parts : kParts) & part;
  }

  // All that comes before the rounding. `slots` hold the residual as
  // Accumulator::prefetch_residual() leaves it, but runs under 16 bytes are read here, after
  // `find_pixels` has set the tile's.
  template <class FindPixels>
  __device__ __forceinline__ void finish(const OutputStage& out, const void* slots,
                                         FindPixels find_pixels) {
    if (has(kCurve)) {
      if (has(kCurveClamp)) clamp(stage_.before);
      common::bend<__half>(stage_.kind, out.common.alpha, values_, [] {});
      map([&](float x) { return fmaf(x, stage_.of_curve.slope, stage_.of_curve.offset); });
    }
    if (has(kResidual)) {
      if (has(kInnerClamp)) clamp(stage_.inner);
      find_pixels();
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Bytes z{};
        if constexpr (kRun == 16)
          z = static_cast<const Bytes*>(slots)[slot_of(row)];
        else if (exists(row))
          z = *reinterpret_cast<const Bytes*>(static_cast<const char*>(out.residual) + filter() +
                                              int64_t{tile_.pixels[row]} * out.residual_pitch);
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          values_[row * kRun + i] +=
              steps_of(stage_.residual, z.words[i / 4], i % 4) * stage_.residual.scale;
      }
    }
    if (has(kLowClamp)) map([&](float x) { return fmaxf(x, stage_.last.low); });
    if (has(kHighClamp)) map([&](float x) { return fminf(x, stage_.last.high); });
  }

  __device__ __forceinline__ Bytes bytes_of(int row) const {
    const float* v = values_ + row * kRun;
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < kRun; i += 4)
      bytes.words[i / 4] = pack_bytes(v[i], v[i + 1], v[i + 2], v[i + 3]) ^ stage_.flip;
    return bytes;
  }

  __device__ __forceinline__ void keep_as_residual(void* slots) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) static_cast<Bytes*>(slots)[slot_of(row)] = bytes_of(row);
  }

  __device__ __forceinline__ void store_halves(const OutputStage& out) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      if (exists(row))
        Vector<__half, kRun>::from_floats(values_ + row * kRun)
            .store(output_at<__half>(out, tile_.pixels[row], filter()));
  }

  __device__ __forceinline__ void store_bytes(const OutputStage& out) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      store_if(exists(row),
               output_at<char>(out, tile_.pixels[row], tile_.first_filter) + chunk_ * Sums::kChunk,
               bytes_of(row));
  }

 private:
  __device__ __forceinline__ int filter() const {
    return tile_.first_filter + chunk_ * Sums::kChunk;
  }
  __device__ __forceinline__ int slot_of(int row) const { return (chunk_ * kRows + row) * 32; }
  __device__ __forceinline__ bool exists(int row) const {
    return tile_.pixels[row] >= 0 && filter() < tile_.end_filter;
  }
  template <class Function> __device__ __forceinline__ void map(Function function) {
    detail::map(values_, function);
  }
  __device__ __forceinline__ void clamp(const Clamp& bounds) {
    map([&](float x) { return fminf(fmaxf(x, bounds.low), bounds.high); });
  }

  const Sums& tile_;
  const ByteStage& stage_;
  const int chunk_;
  float values_[kRows * kRun];
};

// The epilogue of a GEMM's tile, whose copies have landed. `emit` takes each chunk's Results.
// kStraight adds code without branches for the usual ones, for a kernel with too few warps to hide
// them.
template <bool kStraight, Repertoire kKnows = knows::kAll, class Sums, class FactorsOf, class Emit>
__device__ __forceinline__ void finish(Sums& tile, const OutputStage& out, const ByteStage& stage,
                                       const FactorsOf& factors, const void* slots, Emit emit) {
  using enum ByteStage::Part;
  if (kKnows & knows::kRare && stage.border_bias)
    add_borders(tile, stage, out.filters,
                [&](int row) { return border_row(out, stage, max(tile.pixels[row], 0)); });
  const auto with = [&]<int kParts>(std::integral_constant<int, kParts>) {
    if (kParts != kAnyParts && stage.parts != kParts) return false;
#pragma unroll
    for (int chunk = 0; chunk < Sums::kChunks; ++chunk) {
      Results<Sums, kParts> results(tile, stage, chunk, factors);
      results.finish(out, slots, [] {});
      emit(results);
    }
    return true;
  };
  const auto first_of = [&]<int... kParts>(std::integer_sequence<int, kParts...>) {
    (with(std::integral_constant<int, kParts>{}) || ...);
  };
  if constexpr (!(kKnows & knows::kRare))
    first_of(std::integer_sequence<int, 0, kResidual, kResidual | kInnerClamp>{});
  else if constexpr (kStraight)
    first_of(std::integer_sequence<int, 0, kResidual, kResidual | kInnerClamp, kLowClamp,
                                   kResidual | kLowClamp, kAnyParts>{});
  else
    with(std::integral_constant<int, kAnyParts>{});
}

template <bool kStraight, Repertoire kKnows = knows::kAll, class Sums, class FactorsOf>
__device__ __forceinline__ void store(Sums& tile, const OutputStage& out, const ByteStage& stage,
                                      const FactorsOf& factors, const void* slots) {
  finish<kStraight, kKnows>(tile, out, stage, factors, slots, [&](const auto& results) {
    results.has(ByteStage::kHalves) ? results.store_halves(out) : results.store_bytes(out);
  });
}

// The sums of a shortcut become the tile's residual.
template <class Sums, class FactorsOf>
__device__ __forceinline__ void keep_shortcut(Sums& tile, const ByteStage& stage,
                                              const FactorsOf& factors, void* slots) {
#pragma unroll
  for (int chunk = 0; chunk < Sums::kChunks; ++chunk)
    Results<Sums>(tile, stage, chunk, factors).keep_as_residual(slots);
}

}  // namespace onnxfuse::quantized

#include "kernels/device/launch.cuh"
#include "kernels/device/mma.cuh"
#include "kernels/epilogue/accumulator.cuh"
#include "kernels/epilogue/runs.cuh"
#include "kernels/slim/params.hpp"

namespace onnxfuse::slim {
namespace {

template <class T> __device__ __forceinline__ Vector<T, 8> load_if(bool exists, const T* from) {
  return exists ? Vector<T, 8>::load(from) : Vector<T, 8>{};
}

// A sum does not mind the order of its terms, so a lane takes eight neighbouring channels of a
// unit.
template <class T, int kUnits, bool kAffine>
__global__ __launch_bounds__(32 * warps_per_sm(kUnits),
                             1) void conv(const __grid_constant__ Params p) {
  if constexpr (!kMultiplies<T>) return absent();
  using Sums = Accumulator<T, 1, kGroup>;
  extern __shared__ __align__(16) char memory[];
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  int team = warp, first_tile = blockIdx.x;
  const int part = p.team.peel(team), first_filter = p.groups.peel(first_tile) * kGroup;
  const int channel = part * kUnits * kUnit + lane % 4 * 8, filter = first_filter + lane % 4 * 8;
  const auto has = [&](int unit) { return channel + unit * kUnit < p.channels; };

  release_next_kernel();
  if (!p.constant_weights) wait_for_inputs();
  Vector<T, 8> weights[kUnits][4];
  float scales[kUnits], shifts[kUnits];  // as the bias, one to a lane
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    const int at = channel + unit * kUnit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = first_filter + Sums::filter_in(i * 8 + lane / 4);
      weights[unit][i] = load_if(has(unit) && own < p.out.filters,
                                 static_cast<const T*>(p.weights) + own * p.channels + at);
    }
    if constexpr (kAffine) {
      const int own = (part * kUnits + unit) * kUnit + lane;
      scales[unit] = p.scale && own < p.channels ? p.scale[own] : 1;
      shifts[unit] = p.shift && own < p.channels ? p.shift[own] : 0;
    }
  }
  const float bias = part == 0 ? bias_of(p.out, first_filter + lane) : 0;
  const auto of_run = [&](float spread, int i) { return __shfl_sync(~0u, spread, lane * 8 + i); };

  // This lane's place in the team's first part. Successive tiles use two sets of parts in turn.
  char* parts = memory + (warp - part) * kPartBytes + lane * 16;
  int other_parts = blockDim.x / 32 * kPartBytes;
#pragma unroll 1
  for (int first = first_tile * p.teams; first < p.tiles; first += p.tile_step) {
    const int tile = min(first + team, p.tiles - 1);
    int sample = p.backwards ? p.tiles - 1 - tile : tile;
    const int position = p.area_tiles.peel(sample) * kTilePixels + lane / 4;
    const T* from[2];
    Runs<T, 2> runs{.filter = filter};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int pixel = sample * p.area + min(position + 8 * i, p.area - 1);
      const bool stores = first + team < p.tiles && position + 8 * i < p.area &&
                          filter < p.out.filters && (part == i || p.team.value() == 1);
      from[i] = static_cast<const T*>(p.input) + int64_t{pixel} * p.pitch + channel;
      runs.pixels[i] = stores ? pixel : -1;
    }
    const T* const gate = static_cast<const T*>(p.gate) + int64_t{sample} * p.channels + channel;
    wait_for_inputs();
    Vector<T, 8> inputs[kUnits][2], gates[kUnits];
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
      for (int i = 0; i < 2; ++i) inputs[unit][i] = load_if(has(unit), from[i] + unit * kUnit);
      if constexpr (!kAffine) gates[unit] = load_if(p.gate && has(unit), gate + unit * kUnit);
    }
    runs.load_residuals(p.out);

    Sums sums;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.at(0, 0, i) = sums.at(1, 0, i) = of_run(bias, i);
#pragma unroll
    for (int step = 0; step < 2 * kUnits; ++step) {
      const int unit = step / 2, word = step % 2 * 2;
      uint32_t a[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int at = word + half;
        float2 scale, shift;
        if constexpr (kAffine) {
          scale = {of_run(scales[unit], 2 * at), of_run(scales[unit], 2 * at + 1)};
          shift = {of_run(shifts[unit], 2 * at), of_run(shifts[unit], 2 * at + 1)};
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          uint32_t& pair = a[2 * half + i] = inputs[unit][i].words[at];
          if constexpr (kAffine) {
            const float2 x = unpack_pair<T>(pair);
            pair = pack_clamped_pair<T>(p.clamp, x.x * scale.x + shift.x, x.y * scale.y + shift.y);
          } else if (p.gate) {
            pair = multiply_pairs<T>(pair, gates[unit].words[at]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma<T>(sums.sums[0] + 4 * i, a, weights[unit][i].words[word],
               weights[unit][i].words[word + 1]);
    }

    if (p.team.value() == 1) {
      runs.store(p.out, [&](int run, int i) { return sums.at(run, 0, i); });
      continue;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto sum = [&](int j) { return sums.at(i / 2, 0, i % 2 * 4 + j); };
      *reinterpret_cast<float4*>(parts + part * kPartBytes + i * kRunHalfBytes) = {sum(0), sum(1),
                                                                                   sum(2), sum(3)};
    }
    const Runs<T, 1> own{{max(runs.pixels[0], runs.pixels[1])},
                         filter,
                         {part ? runs.residuals[1] : runs.residuals[0]}};
    __syncthreads();
    if (part < 2)
      own.store_total(p.out, parts + part * 2 * kRunHalfBytes, p.team.value(), kPartBytes);
    parts += other_parts, other_parts = -other_parts;
  }
}

template <class T, bool kAffine, int... kUnits> void add_instances(KernelTable& table) {
  (add_instance(table, {kDataTypeOf<T>, kUnits, kAffine, conv<T, kUnits, kAffine>}), ...);
}

}  // namespace

void add_kernels(KernelTable& table) {
  add_instances<__half, false, 1, 2, 3>(table);
  add_instances<__half, true, 1, 2>(table);
  add_instances<__nv_bfloat16, false, 1, 2, 3>(table);
}

}  // namespace onnxfuse::slim

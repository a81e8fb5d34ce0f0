// Means and variances that can be joined, and the norm that follows from them.
#pragma once

#include "core/activation.hpp"
#include "kernels/memory/moments.hpp"

namespace onnxfuse {

// Adds `part` to sums that keep the pivot of their first part. This is cheaper than joining
// moments, and as accurate for a handful of parts.
__device__ __forceinline__ void absorb(PartialSums& sums, const PartialSums& part) {
  if (sums.count == 0) sums.pivot = part.pivot;
  const float gap = part.pivot - sums.pivot, moved = fmaf(part.count, gap, part.sum);
  if (part.count > 0) {
    sums.count += part.count;
    sums.sum += moved;
    sums.squares += fmaf(gap, moved + part.sum, part.squares);
  }
}

struct Moments {
  float count = 0, mean = 0, spread = 0;  // the last is the sum of (x - mean)^2

  static __device__ __forceinline__ Moments of(const PartialSums& part) {
    const float offset = part.sum * detail::reciprocal(part.count);
    return part.count > 0
               ? Moments{part.count, part.pivot + offset, part.squares - part.sum * offset}
               : Moments{};
  }

  __device__ __forceinline__ PartialSums sums() const { return {count, mean, 0, spread}; }

  // The update of Chan, Golub and LeVeque, in which a large mean cancels before it is squared.
  __device__ __forceinline__ void join(const Moments& other) {
    const float share = count > 0 ? other.count * detail::reciprocal(count + other.count) : 1;
    const float gap = other.mean - mean, step = gap * share;
    spread += other.spread + gap * count * step;
    mean += step;
    count += other.count;
  }

  // Leaves the whole in the first of each `lanes` lanes, a power of two. Whole warps must call it.
  __device__ __forceinline__ void join_lanes(int lanes) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= lanes) break;
      const auto beside = [&](float value) { return __shfl_xor_sync(~0u, value, distance); };
      join({beside(count), beside(mean), beside(spread)});
    }
  }

  // Rounding may leave the spread just below 0.
  __device__ __forceinline__ float inverse_deviation(float epsilon) const {
    return rsqrtf(max_keeping_nan(spread * detail::reciprocal(count), 0) + epsilon);
  }
};

// What follows the statistics, for one sample and channel.
template <class T> struct NormAffine {
  float scale = 1, bias = 0;
  T sample_scale = T(1.f), sample_shift = T(0.f);
};

template <class T> class NormWriter {
 public:
  explicit NormWriter(const NormStatistics& op)
      : scale_(op.scale),
        bias_(op.bias),
        sample_scale_(static_cast<const T*>(op.sample_scale.values)),
        sample_shift_(static_cast<const T*>(op.sample_shift.values)),
        norm_(op.output),
        channels_(int(op.channels)),
        scale_pitch_(int(op.sample_scale.pitch)),
        shift_pitch_(int(op.sample_shift.pitch)),
        epsilon_(op.epsilon) {}

  // Weights have often left L2 since the last run. Any kernel may ask for them before its wait.
  __device__ __forceinline__ void prefetch(int channel) const {
    if (scale_) asm volatile("prefetch.global.L2 [%0];" ::"l"(scale_ + channel));
    if (bias_) asm volatile("prefetch.global.L2 [%0];" ::"l"(bias_ + channel));
  }

  __device__ __forceinline__ NormAffine<T> load(int sample, int channel) const {
    NormAffine<T> affine;
    if (scale_) affine.scale = scale_[channel];
    if (bias_) affine.bias = bias_[channel];
    if (sample_scale_) affine.sample_scale = sample_scale_[sample * scale_pitch_ + channel];
    if (sample_shift_) affine.sample_shift = sample_shift_[sample * shift_pitch_ + channel];
    return affine;
  }

  __device__ __forceinline__ void store(int sample, int channel, const Moments& group,
                                        const NormAffine<T>& affine) const {
    const float scale = group.inverse_deviation(epsilon_) * affine.scale;
    const float shift = affine.bias - group.mean * scale;
    float* to = norm_ + (2 * sample * channels_ + channel);
    to[0] = scale * float(affine.sample_scale);
    to[channels_] = shift * float(affine.sample_scale) + float(affine.sample_shift);
  }

 private:
  const float *scale_, *bias_;
  const T *sample_scale_, *sample_shift_;
  float* norm_;
  int channels_, scale_pitch_, shift_pitch_;
  float epsilon_;
};

}  // namespace onnxfuse

// The ways in which operands reach shared memory. A feed's fetch() starts the copies of its next
// step, and its next_rows() says where ldmatrix finds the input of the next step to be multiplied.
// On Turing the copies wait in registers, and land() stores those of the last fetch().
#pragma once

#include "kernels/gemm/pipeline/tile.cuh"

namespace onnxfuse::sm80_gemm {

// Each thread copies the same unit of a few of a slot's kFilled rows.
template <class S, int kFilled> struct RowCopies {
  static constexpr int kCopies = kFilled * S::kUnits / S::kThreads;
  CopyBatch<kCopies> batch;
  uint32_t slot;

  __device__ __forceinline__ char* target(int i) const {
    return shared_at(slot + S::template target<kFilled>(i));
  }

  template <class Exists>
  __device__ __forceinline__ void start(uint32_t to, const uint4* from,
                                        const int (&offsets)[kCopies], Exists exists) {
    slot = to;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) batch.start(i, {target(i), from + offsets[i], exists(i)});
  }

  __device__ __forceinline__ void land() const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) batch.land(i, target(i));
  }
};

template <class S> struct WeightCopier : RowCopies<S, S::kColumns> {
  using RowCopies<S, S::kColumns>::kCopies;
  static constexpr int kSlotBytes = S::kColumns * S::kRowBytes;
  int offsets[kCopies];  // negative past the last filter

  __device__ __forceinline__ void aim(const Source& source, const Place& place) {
    aim(place.first_filter, place.end_filter, source.filter_units);
  }

  __device__ __forceinline__ void aim(int first_filter, int end_filter, int filter_units) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const unsigned column = ((S::warp() * kCopies + i) * 32 + S::lane()) / S::kUnits;
      const int filter = first_filter + column / S::kWarpColumns * S::kWarpColumns +
                         S::template Sums<>::filter_in(column % S::kWarpColumns);
      offsets[i] = filter < end_filter ? filter * filter_units : -1;
    }
  }

  __device__ __forceinline__ void copy(uint32_t slot, const uint4* from, bool exists) {
    this->start(slot, from, offsets, [&](int i) { return exists && offsets[i] >= 0; });
  }
};

// A ring that has one slot of inputs for each step.
template <class S> struct InputRing {
  static constexpr int kCopies = RowCopies<S, S::kRows>::kCopies;
  const Params& p;
  const uint32_t ring;
  uint32_t write_slot = 0, read_slot = 0, rows = 0;
  RowCopies<S, S::kRows> inputs;
  WeightCopier<S> weights;

  __device__ __forceinline__ InputRing(const Params& p, uint32_t ring) : p(p), ring(ring) {}

  // Whether land() writes where the current step is read from.
  __device__ __forceinline__ bool lands_in_place() const { return p.stages == 1; }
  __device__ __forceinline__ void land() const { inputs.land(), weights.land(); }

  template <class Exists>
  __device__ __forceinline__ void copy(const uint4* from, const int (&offsets)[kCopies],
                                       Exists exists) {
    inputs.start(ring + write_slot, from, offsets, exists);
    write_slot = next_slot(write_slot, p.input_slot_bytes, p.input_ring_bytes);
  }

  __device__ __forceinline__ void next_rows() {
    rows = ring + read_slot + S::swizzled(S::input_row());
    read_slot = next_slot(read_slot, p.input_slot_bytes, p.input_ring_bytes);
  }

  __device__ __forceinline__ const char* row(int m, int product) const {
    return shared_at(rows ^ product * 32) + m * 16 * S::kRowBytes;
  }
};

// The sum runs over taps and then channels with no gaps, so a step may span several taps. A thread
// keeps an offset and a mask of taps for each of its rows, and does arithmetic only at a new tap.
template <class S> struct GatherFeed : InputRing<S> {
  using Ring = InputRing<S>;
  using Ring::p, Ring::kCopies, Ring::weights;
  static constexpr uint32_t kNoTap = 1u << kMaskBits;
  static_assert(S::kRows / S::kWarps <= 32);

  const Place& place;
  int offsets[kCopies];
  uint32_t masks[kCopies], tap_bits;
  const uint4 *input, *filters;
  int unit, tap_end;  // positions in the sum

  __device__ __forceinline__ GatherFeed(const Params& p, const Place& place, uint32_t ring)
      : Ring(p, ring), place(place) {
    const Source& source = p.sources[0];
    int row = own_row();
    uint32_t pixel = 0, mask = 0, pitch = 1, bit = 0;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const AxisWalk& axis = source.axes[i];
      const int from = axis.peel(row, place.phase[i], p.transposed).x;
      mask |= bits_between(taps_inside(source, i, from)) << bit, bit += axis.taps.value();
      pixel += from * pitch, pitch *= axis.input;
    }
    aim(source, place, pixel + row * pitch, mask);
    aim_at_tap();
  }

  // Each lane works out one of the warp's rows, and hands it to the lanes that copy it.
  __device__ __forceinline__ int own_row() const {
    return place.first_row + S::warp() * (S::kRows / S::kWarps) + S::lane();
  }

  __device__ __forceinline__ void aim(const Source& source, const Place& at, uint32_t pixel,
                                      uint32_t mask) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int owner = (i * 32 + S::lane()) / S::kUnits;
      offsets[i] = __shfl_sync(~0u, pixel * source.pitch, owner);
      masks[i] = __shfl_sync(~0u, own_row() < p.rows ? mask : 0, owner);
    }
    weights.aim(source, at);
    unit = S::first_unit(source);
  }

  // A step crosses into one new tap at most where taps are skipped.
  __device__ __forceinline__ void seek() {
    while (!aim_at_tap() && p.skips_taps && unit < p.sources[0].length)
      unit += p.sources[0].units.value();
  }

  // Returns whether the tap at `unit` exists.
  __device__ __forceinline__ bool aim_at_tap() {
    const Source& source = p.sources[0];
    bool exists = unit < source.length;
    int rest = unit, shift = 0, tap = 0, pitch = 1, taps = 1, bit = 0;
    const int channel = source.units.peel(rest), units = source.units.value();
    tap_bits = 0;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const AxisWalk& axis = source.axes[i];
      const int index = i ? axis.taps.peel(rest) : rest;
      const int position = place.phase[i] + index * axis.phases.value();
      exists &= position < axis.kernel;
      tap_bits |= 1u << ((bit + index) & 31), bit += axis.taps.value();
      shift += index * axis.tap_step * pitch, pitch *= axis.input;
      tap += position * taps, taps *= axis.kernel;
    }
    input = static_cast<const uint4*>(source.input) +
            (shift * source.pitch + place.group * units + channel);
    filters = static_cast<const uint4*>(source.weights) + (tap * units + channel);
    tap_end = unit - channel + units;
    if (!exists) tap_bits = kNoTap;
    return exists;
  }

  // It has one tap, and no padding.
  __device__ __forceinline__ void turn_to_shortcut() {
    const Source& source = p.sources[1];
    Place at = place;
    at.first_filter = opaque(at.first_filter);
    int row = opaque(own_row());
    uint32_t pixel = 0, pitch = 1;
#pragma unroll
    for (int i = 2; i >= 1; --i) {
      pixel += source.axes[i].peel(row, 0, false).x * pitch;
      pitch *= source.axes[i].input;
    }
    aim(source, at, pixel + row * pitch, 1);
    input = static_cast<const uint4*>(source.input) + unit;
    filters = static_cast<const uint4*>(source.weights) + unit;
    tap_end = source.length, tap_bits = unit < tap_end ? 1 : kNoTap;
  }

  __device__ __forceinline__ void fetch(int step, uint32_t weight_slot) {
    if (step == p.sources[0].steps) turn_to_shortcut();
    Ring::copy(input, offsets, [&](int i) { return !(tap_bits & ~masks[i]); });
    weights.copy(weight_slot, filters, tap_bits != kNoTap);
    unit += S::kUnits, input += S::kUnits, filters += S::kUnits;
    if (unit < tap_end) return;
    if (step < p.sources[0].steps)
      seek();
    else
      tap_bits = kNoTap;
  }
};

// The shortcut's steps alone.
template <class S> struct ShortcutFeed : GatherFeed<S> {
  using GatherFeed<S>::GatherFeed;

  __device__ __forceinline__ void fetch(int step, uint32_t weight_slot) {
    GatherFeed<S>::fetch(this->p.sources[0].steps + step, weight_slot);
  }
};

template <class S> struct PointwiseFeed : InputRing<S> {
  using Ring = InputRing<S>;
  using Ring::p, Ring::kCopies, Ring::weights;

  const Place& place;
  int offsets[kCopies];  // negative past the last pixel
  int unit;

  __device__ __forceinline__ PointwiseFeed(const Params& p, const Place& place, uint32_t ring)
      : Ring(p, ring), place(place), unit(S::first_unit(p.sources[0])) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = place.first_row + ((S::warp() * kCopies + i) * 32 + S::lane()) / S::kUnits;
      offsets[i] = row < p.rows ? row * p.sources[0].pitch : -1;
    }
    weights.aim(p.sources[0], place);
  }

  __device__ __forceinline__ void fetch(int, uint32_t weight_slot) {
    const Source& source = p.sources[0];
    const bool exists = unit < source.length;
    Ring::copy(static_cast<const uint4*>(source.input) + unit, offsets,
               [&](int i) { return exists && offsets[i] >= 0; });
    weights.copy(weight_slot, static_cast<const uint4*>(source.weights) + unit, exists);
    unit += S::kUnits;
  }
};

// For stride 1. The rows are the input's pixels, of which a smaller output leaves some unused. A
// tap is then a fixed number of pixels further on for every row, and a lane whose tap lies in the
// padding points ldmatrix at zeros instead. Turing has one slot for the input, and holds the next
// copy in registers.
template <class S> struct HaloFeed {
  static constexpr int kHeld = held_halo_units(S::kSums), kPassBytes = S::kThreads * kUnitBytes;
  const Params& p;
  const Place& place;
  const uint32_t ring;
  WeightCopier<S> weights;
  // What is fetched.
  int copy, taps_left = 0;
  const uint4* filters;
  bool has_channel;
  uint32_t write_slot = 0;
  CopyBatch<kHeld> batch;
  // What is multiplied.
  uint32_t masks[S::kTilesM], rows[S::kTilesM], read_slot = 0, shift = 0;
  int tap, column = 0, taps_read = 0;

  __device__ __forceinline__ HaloFeed(const Params& p, const Place& place, uint32_t ring)
      : p(p), place(place), ring(ring), copy(threadIdx.y * p.team_copies) {
    weights.aim(p.sources[0], place);
    int chunk = copy;
    tap = p.chunk_copies.peel(chunk) * p.copy_taps;
    if (threadIdx.x < kZeroBytes / kUnitBytes && threadIdx.y == 0)
      reinterpret_cast<uint4*>(shared_at(p.zeros_offset))[threadIdx.x] = {};
  }

  // This can wait until the first copies are under way.
  __device__ __forceinline__ void find_padding() {
    const Source& source = p.sources[0];
#pragma unroll
    for (int m = 0; m < S::kTilesM; m += 2) {
      int row = place.first_row + S::warp_row() + m * 16 + S::lane();
      const auto inside = [&](int i, int scale) {
        return bits_between(taps_inside(source, i, source.axes[i].peel(row, 0, false).x), scale);
      };
      uint32_t mask = inside(2, 1) * p.row_starts;
      mask &= inside(1, source.axes[2].kernel) * p.plane_starts;
      mask &= inside(0, source.axes[2].kernel * source.axes[1].kernel);
      masks[m] = __shfl_sync(~0u, mask, S::lane() % 16);
      if (m + 1 < S::kTilesM) masks[m + 1] = __shfl_sync(~0u, mask, S::lane() % 16 + 16);
    }
    if (S::kWarps == 1) __syncthreads();  // for the zeros
  }

  __device__ __forceinline__ void fetch(int, uint32_t weight_slot) {
    if (taps_left == 0) fetch_input();
    weights.copy(weight_slot, filters, has_channel);
    filters += p.sources[0].units.value(), --taps_left;
  }

  __device__ __forceinline__ void fetch_input() {
    constexpr int kRowsAtOnce = S::kThreads / S::kUnits;
    const Source& source = p.sources[0];
    const auto& [depth, height, width] = source.axes;
    int chunk = copy++;
    int plane = p.chunk_copies.peel(chunk);
    const int units = source.units.value();
    const int channel = chunk * S::kUnits + S::unit(), first = threadIdx.x / S::kUnits;
    has_channel = channel < units, taps_left = p.copy_taps;
    filters = static_cast<const uint4*>(source.weights) + (plane * p.copy_taps * units + channel);
    const int tap_row = p.plane_copies.peel(plane);
    const int line = (plane * depth.tap_step - depth.pad) * height.input +
                     tap_row * height.tap_step - height.pad;
    int pixel = place.first_row + first + line * width.input - width.pad;
    const uint4* from = static_cast<const uint4*>(source.input) + (place.group * units + channel);
    const unsigned pixels = has_channel ? p.rows : 0;
    if constexpr (kTuring) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i, pixel += kRowsAtOnce)
        batch.start(i,
                    {nullptr, from + pixel * source.pitch, holds(i) && unsigned(pixel) < pixels});
    } else {
      const uint32_t slot = ring + write_slot, end = slot + p.copy_rows * S::kRowBytes;
#pragma unroll 2
      for (uint32_t to = slot + threadIdx.x * kUnitBytes; to < end;
           to += kPassBytes, pixel += kRowsAtOnce)
        copy_or_clear(shared_at(S::swizzled(to)), from + pixel * source.pitch,
                      unsigned(pixel) < pixels);
      write_slot = next_slot(write_slot, p.input_slot_bytes, p.input_ring_bytes);
    }
  }

  __device__ __forceinline__ bool holds(int i) const {
    const int first = i * S::kThreads / S::kUnits;
    return first < S::kRows || first + threadIdx.x / S::kUnits < p.copy_rows;
  }
  __device__ __forceinline__ bool holds_input() const { return taps_left == p.copy_taps - 1; }
  __device__ __forceinline__ bool lands_in_place() const { return p.stages == 1 || holds_input(); }

  __device__ __forceinline__ void land() const {
    weights.land();
    if (!holds_input()) return;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int rest = i * kPassBytes % 1024;  // the swizzle's period
      const uint32_t first = S::swizzled(ring + threadIdx.x * kUnitBytes + rest);
      if (holds(i)) batch.land(i, shared_at(first) + (i * kPassBytes - rest));
    }
  }

  __device__ __forceinline__ void next_rows() {
    const AxisWalk &height = p.sources[0].axes[1], &width = p.sources[0].axes[2];
    const uint32_t first = S::swizzled(ring + read_slot + shift + S::input_row());
    const uint32_t zeros = p.zeros_offset + first % kZeroBytes;  // in the same banks
#pragma unroll
    for (int m = 0; m < S::kTilesM; ++m)
      rows[m] = masks[m] >> tap & 1 ? first + m * 16 * S::kRowBytes : zeros;
    shift += width.tap_step * S::kRowBytes;
    if (++column == width.kernel) {
      column = 0;
      shift += (height.tap_step * width.input - width.kernel * width.tap_step) * S::kRowBytes;
    }
    if (++tap == p.taps) tap = 0;
    if (++taps_read == p.copy_taps) {
      taps_read = shift = 0;
      read_slot = next_slot(read_slot, p.input_slot_bytes, p.input_ring_bytes);
    }
  }

  __device__ __forceinline__ const char* row(int m, int product) const {
    return shared_at(rows[m] ^ product * 32);
  }
};

// The rows after a step's inputs hold its channels' gates, one row for each sample of the tile, or
// else their scales and then their shifts.
template <class S> struct PrologueFeed : PointwiseFeed<S> {
  using Base = PointwiseFeed<S>;
  using Base::Base, Base::p;
  static constexpr int kSideOffset = S::kRows * S::kRowBytes;
  static constexpr int kSideCopies = ceil_div(kSideRows * S::kUnits, S::kThreads);
  static constexpr int kWidening = sizeof(float) / sizeof(typename S::Element);
  static constexpr int kVectorUnits = kWidening * S::kUnits;
  uint32_t side;
  CopyBatch<kSideCopies> batch;

  __device__ __forceinline__ const float* vector_of(unsigned i) const {
    return i < kVectorUnits ? p.input_scale : p.input_shift;
  }
  __device__ __forceinline__ bool is_copied(unsigned i) const {
    return p.input_gate ? i < kSideRows * S::kUnits : i < 2 * kVectorUnits && vector_of(i);
  }

  __device__ __forceinline__ void fetch(int step, uint32_t weight_slot) {
    const int first = this->unit - S::unit(), units = p.sources[0].units.value();
#pragma unroll
    for (int j = 0; j < kSideCopies; ++j) {
      const unsigned i = j * S::kThreads + threadIdx.x;
      char* const to = shared_at(this->ring + this->write_slot + kSideOffset + i * kUnitBytes);
      const int sample = p.area.divide(this->place.first_row) + i / S::kUnits;
      const int at = kWidening * first + i % kVectorUnits;
      const Copy copy =
          p.input_gate
              ? Copy{to, static_cast<const uint4*>(p.input_gate) + (sample * units + this->unit),
                     sample < p.batch && this->unit < units}
              : Copy{to, vector_of(i) + (this->place.run * p.input_run_pitch + 4 * at),
                     at < kWidening * units};
      if (kTuring || is_copied(i)) batch.start(j, {to, copy.from, copy.exists && is_copied(i)});
      if (const float neutral = i < kVectorUnits;
          step < p.stages && i < 2 * kVectorUnits && !is_copied(i))
        *reinterpret_cast<float4*>(to) = {neutral, neutral, neutral, neutral};
    }
    Base::fetch(step, weight_slot);
  }

  __device__ __forceinline__ void land() const {
#pragma unroll
    for (int j = 0; j < kSideCopies; ++j)
      if (const unsigned i = j * S::kThreads + threadIdx.x; is_copied(i))
        batch.land(j, shared_at(this->inputs.slot + kSideOffset + i * kUnitBytes));
    Base::land();
  }

  __device__ __forceinline__ void next_rows() {
    side = this->ring + this->read_slot + kSideOffset;
    Base::next_rows();
  }
};

}  // namespace onnxfuse::sm80_gemm

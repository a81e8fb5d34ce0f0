// Shares out a channels-last tensor. A thread takes one vector of channels in a few pixels of one
// sample, so it loads what belongs to a channel or a sample once.
#pragma once

#include "kernels/device/divisor.hpp"
#include "kernels/memory/elementwise.cuh"

namespace onnxfuse::elementwise {

// A thread's pixels are up to a warp's width apart. So each load is contiguous across the warp, and
// yet the grid moves through memory in order, against the direction of the kernel ahead.
class Strips {
 public:
  struct Place {
    int sample, vector;
    unsigned first;  // pixel, within the sample
  };

  Strips() = default;
  Strips(int64_t batch, int64_t area, int64_t vectors, int pixels_each)
      : vectors_(vectors),
        tiles_(ceil_div<int64_t>(area, 32 * pixels_each)),
        spread_(ceil_div<int64_t>(area, int64_t{tiles_.value()} * pixels_each)),
        tile_pixels_(spread_.value() * pixels_each),
        area_(unsigned(area)),
        items_(unsigned(batch * tiles_.value() * spread_.value() * vectors)),
        backwards_(!last_launch_went_backwards) {}

  LaunchShape shape(const Device& device) const { return cover(items_, device, backwards_); }

  __device__ bool has_work() const { return item_index(backwards_) < items_; }

  __device__ Place place() const {
    int rest = int(item_index(backwards_));
    const int vector = vectors_.peel(rest), offset = spread_.peel(rest), tile = tiles_.peel(rest);
    return {rest, vector, tile * tile_pixels_ + offset};
  }

  __device__ bool exists(const Place& place, int i) const {
    return place.first + i * spread_.value() < area_;
  }

  // Within the sample. One that does not exist gives the last, which may be read in its place.
  __device__ int pixel(const Place& place, int i) const {
    return int(min(place.first + i * spread_.value(), area_ - 1));
  }

  __device__ int area() const { return int(area_); }

 private:
  Divisor vectors_, tiles_, spread_;
  unsigned tile_pixels_ = 0, area_ = 0, items_ = 0;
  bool backwards_ = false;
};

}  // namespace onnxfuse::elementwise

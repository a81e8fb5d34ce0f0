#include "ops/resize.hpp"

#include <algorithm>

namespace onnxfuse {
namespace {

template <class T>
void resample_pixel(const Resize& resize, const T* sample, const int (&at)[3], T* pixel) {
  const auto& [depth, height, width] = resize.axes;
  const auto source = [&](int64_t d, int64_t h, int64_t w) {
    return sample + ((d * resize.axes[1].input + h) * resize.axes[2].input + w) * resize.channels;
  };
  if (!resize.linear) {
    const auto nearest = [&](int i) {
      return resize.axes[i].nearest(resize.coordinates, resize.rounding, at[i]);
    };
    std::copy_n(source(nearest(0), nearest(1), nearest(2)), resize.channels, pixel);
    return;
  }
  const Neighbours planes = depth.neighbours(resize.coordinates, at[0]),
                   rows = height.neighbours(resize.coordinates, at[1]),
                   columns = width.neighbours(resize.coordinates, at[2]);
  for (int64_t c = 0; c < resize.channels; ++c) {
    float sum = 0;
    for (int corner = 0; corner < 8; ++corner) {
      const int d = corner / 4, h = corner / 2 % 2, w = corner % 2;
      sum += planes.weight[d] * rows.weight[h] * columns.weight[w] *
             float(source(planes.at[d], rows.at[h], columns.at[w])[c]);
    }
    pixel[c] = T(sum);
  }
}

template <class T> void run(const Resize& resize) {
  const auto& [depth, height, width] = resize.axes;
  const T* sample = static_cast<const T*>(resize.input);
  T* pixel = static_cast<T*>(resize.output);
  for (int64_t n = 0; n < resize.batch; ++n) {
    for (int d = 0; d < depth.output; ++d)
      for (int h = 0; h < height.output; ++h)
        for (int w = 0; w < width.output; ++w, pixel += resize.channels)
          resample_pixel(resize, sample, {d, h, w}, pixel);
    sample += resize.channels * depth.input * height.input * width.input;
  }
}

}  // namespace

const char* run_on_cpu(const Resize& resize) {
  with_type_or<uint8_t>(resize.type, [&]<class T>(T) { run<T>(resize); });
  return "cpu_resize";
}

}  // namespace onnxfuse

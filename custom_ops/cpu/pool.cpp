#include "ops/pool.hpp"

#include <algorithm>
#include <vector>

namespace onnxfuse {
namespace {

// Pools pixels channel by channel. The sums are doubles, so that a long one does not drift.
template <class T> class PixelPool {
 public:
  PixelPool(PoolMode mode, int64_t channels) : mode_(mode), pooled_(channels, pool_start(mode)) {}

  void add(const T* pixel) {
    is_empty_ = false;
    for (double& pooled : pooled_) {
      const float value = float(*pixel++);
      pooled = mode_ == PoolMode::kMax ? max_keeping_nan(float(pooled), value) : pooled + value;
    }
  }

  // Writes one pixel, starts afresh, and returns the next pixel's address.
  T* store(T* pixel, double count) {
    for (double& pooled : pooled_) {
      if (mode_ == PoolMode::kMax && is_empty_) pooled = sizeof(T) == 1 ? 0 : kEmptyMaximum;
      *pixel++ = T(float(mode_ == PoolMode::kMax ? pooled : pooled / std::max(count, 1.0)));
      pooled = pool_start(mode_);
    }
    is_empty_ = true;
    return pixel;
  }

 private:
  PoolMode mode_;
  std::vector<double> pooled_;
  bool is_empty_ = true;
};

template <class T>
void add_window(const Pool& pool, const T* sample, int d, int h, int w, PixelPool<T>& pooled) {
  const auto& [depth, height, width] = pool.axes;
  const Taps planes = depth.inside(d), rows = height.inside(h), columns = width.inside(w);
  for (int64_t t = 0; t < planes.count; ++t)
    for (int64_t r = 0; r < rows.count; ++r) {
      const int64_t row =
          (planes.first + t * depth.dilation) * height.input + rows.first + r * height.dilation;
      for (int64_t s = 0; s < columns.count; ++s)
        pooled.add(sample +
                   (row * width.input + columns.first + s * width.dilation) * pool.input_pitch());
    }
}

template <class T> void run(const Pool& pool) {
  const auto& [depth, height, width] = pool.axes;
  const T* x = static_cast<const T*>(pool.input);
  T* y = static_cast<T*>(pool.output);
  PixelPool<T> pooled(pool.mode, pool.channels);
  for (int64_t n = 0, pixel = 0; n < pool.batch; ++n) {
    const T* sample = x + n * pool.input_pitch() * depth.input * height.input * width.input;
    for (int d = 0; d < depth.output; ++d)
      for (int h = 0; h < height.output; ++h)
        for (int w = 0; w < width.output; ++w, ++pixel) {
          add_window(pool, sample, d, h, w, pooled);
          pooled.store(y + pixel * pool.output_pitch(),
                       double(depth.counted(d)) * height.counted(h) * width.counted(w));
        }
  }
}

template <class T> void run(const GlobalPool& pool) {
  const T* x = static_cast<const T*>(pool.input);
  T* y = static_cast<T*>(pool.output);
  PixelPool<T> pooled(pool.mode, pool.channels);
  for (int64_t n = 0; n < pool.batch; ++n) {
    for (int64_t pixel = 0; pixel < pool.area; ++pixel, x += pool.channels) pooled.add(x);
    y = pooled.store(y, double(pool.area));
  }
}

}  // namespace

const char* run_on_cpu(const Pool& pool) {
  with_type_or<uint8_t>(pool.type, [&]<class T>(T) { run<T>(pool); });
  return "cpu_pool";
}

const char* run_on_cpu(const GlobalPool& pool) {
  with_type(pool.type, [&]<class T>(T) { run<T>(pool); });
  return "cpu_global_pool";
}

}  // namespace onnxfuse

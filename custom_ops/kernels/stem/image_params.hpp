// The parameters of a kernel for an image network's first layer.
#pragma once

#include "kernels/device/byte_grid.hpp"
#include "kernels/epilogue/stage.hpp"
#include "kernels/memory/moments.hpp"
#include "kernels/stem/source.hpp"

namespace onnxfuse::image {

inline constexpr int kPooledColumns = 7;  // what a 3x3 pool of stride 2 makes of one strip

// The classifiers' strided stems pad with zeros, and are spared the other modes' arithmetic.
constexpr bool takes_pad_modes(int stride) { return stride == 1; }

// The large windows at stride 1 are those of networks that normalize each image.
constexpr bool makes_norms(int element_bytes, int height, int stride) {
  return element_bytes == 2 && height > 3 && stride == 1;
}

struct Params {
  OutputStage out;  // with a common epilogue and no residual
  const void *input, *weights;
  int float_input, constant_weights, channels;
  unsigned sample_stride, channel_stride, row_stride, pixel_stride;
  int height, width, pad_top, pad_left, stride_x, dilation_x;
  PadMode pad_mode;
  Divisor kernel_width;
  Divisor strips, bands;  // an item is one warp's work: a strip of a band of a sample
  int band_rows, steps;   // stored rows, and rows of the convolution, of one band
  int items;
  PartialSums* partials;  // if a norm is made; each item is a part of its statistics
  int pool_top, pool_left, stored_height, stored_width;

  // Of a kernel that converts.
  int byte_input, byte_output, has_prologue;
  const float *input_scale, *input_shift;
  Clamp input_clamp;
  ByteGrid output_grid;
};

}  // namespace onnxfuse::image

// Depthwise convolution of any geometry, type and channel multiplier, on the ordinary FMA units.
//
// A block keeps the weights of a slab of filters in shared memory, as float32 by tap. A thread
// makes one run of filters for a strip of kPixels outputs, along the axis with the most taps.
//
// With stride s and dilation d on that axis, and g their common divisor, outputs d / g apart and
// taps s / g apart both read inputs s * d / g apart. So the outputs of a strip are that far apart,
// the taps fall into s / g classes, and for each class one window of inputs slides along the strip.
// A short strip has the registers for a window that moves by two instead, which at stride 2 saves a
// round of loads.
#pragma once

#include "core/data_type.hpp"
#include "kernels/epilogue/stage.hpp"
#include "plan/forward.hpp"

namespace onnxfuse::strip {

inline constexpr int kThreads = 256, kMaxSharedBytes = 48 * 1024;
inline constexpr int kLongStrip = 8, kShortStrip = 4, kFewTaps = 3;

// The most taps that one window serves.
ONNXFUSE_PORTABLE constexpr int window_taps(int pixels) { return pixels == kLongStrip ? 8 : 5; }

struct WindowAxis {
  int input, kernel, stride, dilation, pad;
  int input_pitch, output_pitch, tap_pitch;  // in pixels, and in taps
};

struct Params {
  OutputStage out;
  const void *input, *weights;
  WindowAxis axes[3];  // the strips lie along the last
  int channel_pitch, input_area, output_area, constant_weights;
  int length, classes, input_step;        // the strips' axis: its outputs, and as above
  int64_t window_step;                    // input_step in elements
  int doubles, window_taps;               // the window moves by two; the most taps that it serves
  Divisor spacing;                        // of a strip's outputs
  Divisor multiplier, taps, slabs, runs;  // runs per slab
  Divisor planes, lines, strips;          // how many on each axis
  int items, item_step;                   // strips in all, and between a thread's
};

struct Variant {
  DataType type;
  int run, pixels;
  bool shared;
  void (*function)(Params);
};

struct Schedule {
  Params params;  // without buffers
  int blocks, shared_bytes;
};

void add_variant(KernelTable& table, const Variant& variant);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::strip

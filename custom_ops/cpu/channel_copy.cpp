#include "ops/channel_copy.hpp"

#include <cstring>

namespace onnxfuse {

const char* run_on_cpu(const ChannelCopy& copy) {
  for (int64_t pixel = 0; pixel < copy.pixels; ++pixel)
    for (const ChannelSlice& slice : copy.slices)
      std::memcpy(slice.to + pixel * slice.to_pitch, slice.from + pixel * slice.from_pitch,
                  slice.bytes);
  return "cpu_channel_copy";
}

}  // namespace onnxfuse

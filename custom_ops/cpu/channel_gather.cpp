#include "ops/channel_gather.hpp"

#include <cstring>

namespace onnxfuse {

const char* run_on_cpu(const ChannelGather& gather) {
  const int64_t size = size_of(gather.type);
  const char* from = static_cast<const char*>(gather.input);
  char* to = static_cast<char*>(gather.output);
  for (int64_t pixel = 0; pixel < gather.pixels; ++pixel)
    for (int64_t channel = 0; channel < gather.output_channels; ++channel, to += size) {
      const int64_t index = gather.indices[channel];
      if (index >= 0 && index < gather.input_channels)
        std::memcpy(to, from + (pixel * gather.input_channels + index) * size, size);
      else
        std::memset(to, 0, size);
    }
  return "cpu_channel_gather";
}

}  // namespace onnxfuse

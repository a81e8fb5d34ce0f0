#include "ort/channel_range.hpp"

#include "core/error.hpp"
#include "ops/channel_copy.hpp"

namespace onnxfuse::ort {

std::optional<int64_t> read_channel(const Node& node, const char* name) {
  const auto value = node.integer(name);
  require(!value || (*value >= 0 && *value <= kMaxWindowValue), "attribute ", name, " is ",
          value.value_or(0), ", but must be from 0 to ", kMaxWindowValue);
  return value;
}

int64_t narrow(Tensor& tensor, std::optional<int64_t> start, int64_t channels) {
  if (!start) return 0;
  tensor.require_rank(2, kMaxRank);
  const int64_t gap = tensor.shape.channels() - channels;
  require(*start <= gap, tensor.name, " has shape ", tensor.shape, ", which does not hold ",
          channels, " channels from ", *start, " on");
  if (tensor.shape.elements())
    tensor.data = static_cast<const char*>(tensor.data) + *start * size_of(tensor.type());
  tensor.shape = tensor.shape.with_channels(channels);
  return gap;
}

bool is_in_vectors(Range<const void> range, int64_t channels, DataType type) {
  return (reinterpret_cast<uintptr_t>(range.data) | (channels | range.gap) * size_of(type)) % 16 ==
         0;
}

void copy_range(Call& call, const Shape& shape, DataType type, Range<const void> from,
                Range<void> to) {
  if (shape.elements() == 0) return;
  const int64_t size = size_of(type), bytes = shape.channels() * size;
  const ChannelSlice slice{static_cast<const char*>(from.data), static_cast<char*>(to.data), bytes,
                           bytes + from.gap * size, bytes + to.gap * size};
  const ChannelCopy copy{shape.with_channels(1).elements(), {slice}};
  call.launch_step(copy, 0, 2.0 * copy.pixels * bytes);
}

Source::Source(const Node& node)
    : start_(read_channel(node, "input_start")), channels_(read_channel(node, "input_channels")) {
  require(start_.has_value() == channels_.has_value(),
          "attributes input_start and input_channels must be given together");
}

Destination::Destination(const Node& node)
    : start_(read_channel(node, "output_start")), channels_(read_channel(node, "output_channels")) {
  require(start_.has_value() == channels_.has_value(),
          "attributes output_start and output_channels must be given together");
}

Range<void> Destination::open(Call& call, const Shape& result, DataType type) const {
  const Tensor others = call.optional_input("destination");
  require(is_range() || !others, "input destination needs the attribute output_start");
  if (!is_range()) {
    void* data = call.output(0, result, type);
    return {result.elements() ? data : nullptr};
  }
  const Shape whole = result.with_channels(*channels_);
  const int64_t gap = *channels_ - result.channels();
  require(*start_ <= gap, "the result has shape ", result, ", which does not fit in ", *channels_,
          " channels from ", *start_, " on");
  if (others) {
    others.require_type(type);
    require(others.shape == whole, "destination has shape ", others.shape, ", but must be ", whole);
  }
  void* data = call.output(0, whole, type);
  // ONNX Runtime gives the output the destination's own memory, unless the caller keeps it.
  if (others && others.data != data) copy_range(call, whole, type, {others.data}, {data});
  if (result.elements() == 0) return {};
  return {static_cast<char*>(data) + *start_ * size_of(type), gap};
}

}  // namespace onnxfuse::ort

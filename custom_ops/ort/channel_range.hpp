// Operands that are a range of a wider tensor's channels, which make Concat and Split free.
#pragma once

#include <optional>

#include "ort/call.hpp"
#include "ort/node.hpp"

namespace onnxfuse::ort {

// The channels that lie between one pixel's and the next are the `gap`.
template <class Data> struct Range {
  Data* data;
  int64_t gap = 0;
};

// An attribute that counts channels, if the node has it.
std::optional<int64_t> read_channel(const Node& node, const char* name);

// With a `start`, cuts `tensor` down to `channels` from there. Returns the gap.
int64_t narrow(Tensor& tensor, std::optional<int64_t> start, int64_t channels);

// Whether each pixel of a range of `channels` starts and ends on 16 bytes.
bool is_in_vectors(Range<const void> range, int64_t channels, DataType type);

// Copies a tensor of `shape`, which may be empty.
void copy_range(Call& call, const Shape& shape, DataType type, Range<const void> from,
                Range<void> to);

// What a node without weights reads: the whole of X, or the range that its attributes name.
class Source {
 public:
  explicit Source(const Node& node);

  // Cuts `x` down to the range. Returns the gap.
  int64_t narrow(Tensor& x) const { return ort::narrow(x, start_, channels_.value_or(0)); }

 private:
  std::optional<int64_t> start_, channels_;
};

// Where a node's result goes: the whole of output 0, or the range that its attributes name.
class Destination {
 public:
  // The optional input `destination` gives the output's other channels.
  explicit Destination(const Node& node);

  bool is_range() const { return start_.has_value(); }
  // Makes the output. The data is null when there is nothing to write.
  Range<void> open(Call& call, const Shape& result, DataType type) const;

 private:
  std::optional<int64_t> start_, channels_;
};

}  // namespace onnxfuse::ort

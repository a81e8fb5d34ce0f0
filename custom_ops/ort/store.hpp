// Where and how a convolution's result is stored.
#pragma once

#include <optional>
#include <vector>

#include "ops/conv.hpp"
#include "ort/channel_range.hpp"

namespace onnxfuse::ort {

// Output 0 of a node, ready for its result.
struct Stored {
  Store store;
  DataType type;
  Shape shape;        // of what is stored, with the channels last whatever the layout
  Range<void> range;  // null when there is nothing to write
  bool is_plain;      // the result keeps its shape and its type
  Grid grid;          // of an output of bytes

  void apply_to(ConvProblem& problem) const;
};

class ConvOutput {
 public:
  explicit ConvOutput(const Node& node);

  bool is_range() const { return destination_.is_range(); }
  bool is_channels_first() const { return channels_first_; }
  bool rearranges() const { return kept_ || !shuffle_.empty() || channels_first_; }
  // Makes the output, for a result of this shape and type.
  Stored open(Call& call, const Shape& result, DataType type) const;

 private:
  Destination destination_;
  std::optional<int64_t> kept_;
  std::vector<int64_t> shuffle_;
  bool channels_first_;
  std::optional<Grid> grid_;
};

// Stores a dense result that is not yet in the output, as a kernel of its own.
void store_result(Call& call, const void* result, const Shape& shape, DataType type,
                  const Stored& stored);

}  // namespace onnxfuse::ort

// ChannelConcat, ChannelGather, ChannelInsert and ChannelSplit.
#include <limits>

#include "core/error.hpp"
#include "ops/channel_copy.hpp"
#include "ops/channel_gather.hpp"
#include "ort/channel_range.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

int64_t pixels_of(const Shape& shape) { return shape.with_channels(1).elements(); }

class ChannelConcat final : public Operator {
 public:
  explicit ChannelConcat(const Node& node) : count_(int(node.input_count())) {}

  void compute(Call& call) const override {
    const Tensor first = call.input(0, "the first input");
    first.require_rank(2, kMaxRank);
    const int64_t element = size_of(first.type());
    ChannelCopy copy{pixels_of(first.shape)};
    copy.slices.reserve(count_);
    Shape shape = first.shape.with_channels(0);
    for (int i = 0; i < count_; ++i) {
      const Tensor part = i == 0 ? first : call.input(i, "an input");
      part.require_type(first.type());
      require(
          part.shape.rank() == shape.rank() && part.shape.with_channels(shape.channels()) == shape,
          "input ", i, " has shape ", part.shape, " and input 0 ", first.shape,
          ", but they may differ only in the last axis");
      const int64_t bytes = part.shape.channels() * element;
      if (bytes)
        copy.slices.push_back({static_cast<const char*>(part.data), nullptr, bytes, bytes});
      shape = shape.with_channels(shape.channels() + part.shape.channels());
    }
    char* to = static_cast<char*>(call.output(0, shape, first.type()));
    if (shape.elements() == 0) return;
    for (ChannelSlice& slice : copy.slices) {
      slice.to = to;
      slice.to_pitch = shape.channels() * element;
      to += slice.bytes;
    }
    call.launch_step(copy, 0);
  }

 private:
  int count_;
};

class ChannelGatherOp final : public Operator {
 public:
  explicit ChannelGatherOp(const Node& node)
      : constant_indices_(node.is_constant(node.spec().position_of("indices"))) {}

  void compute(Call& call) const override {
    const Tensor x = call.input("X"), indices = call.input("indices");
    x.require_rank(2, kMaxRank), indices.require_rank(1, 1);
    require(indices.element_type == kInt32, "indices has ONNX element type ", indices.element_type,
            ", but must be int32");
    const Shape shape = x.shape.with_channels(indices.shape[0]);
    void* output = call.output(0, shape, x.type());
    if (shape.elements() == 0) return;
    call.launch_step(ChannelGather{.type = x.type(),
                                   .pixels = pixels_of(shape),
                                   .input_channels = x.shape.channels(),
                                   .output_channels = shape.channels(),
                                   .input = x.data,
                                   .indices = static_cast<const int32_t*>(indices.data),
                                   .constant_indices = constant_indices_,
                                   .output = output},
                     0);
  }

 private:
  bool constant_indices_;
};

class ChannelInsert final : public Operator {
 public:
  explicit ChannelInsert(const Node& node) : source_(node), destination_(node) {
    require(destination_.is_range(), "attribute output_start is missing");
  }

  void compute(Call& call) const override {
    Tensor x = call.input("X");
    x.require_rank(2, kMaxRank);
    const int64_t gap = source_.narrow(x);
    copy_range(call, x.shape, x.type(), {x.data, gap}, destination_.open(call, x.shape, x.type()));
  }

 private:
  Source source_;
  Destination destination_;
};

class ChannelSplit final : public Operator {
 public:
  explicit ChannelSplit(const Node& node)
      : starts_(node.integers("starts", 0, std::numeric_limits<int64_t>::max())),
        ends_(node.integers("ends", 0, std::numeric_limits<int64_t>::max())) {
    require(starts_.size() == node.output_count() && ends_.size() == node.output_count(), "it has ",
            node.output_count(), " outputs, but ", starts_.size(), " starts and ", ends_.size(),
            " ends");
  }

  void compute(Call& call) const override {
    const Tensor x = call.input("X");
    x.require_rank(2, kMaxRank);
    const int64_t element = size_of(x.type());
    ChannelCopy copy{pixels_of(x.shape)};
    copy.slices.reserve(starts_.size());
    for (size_t i = 0; i < starts_.size(); ++i) {
      require(starts_[i] <= ends_[i] && ends_[i] <= x.shape.channels(), "output ", i,
              " takes channels ", starts_[i], " to ", ends_[i], ", but X has shape ", x.shape);
      const Shape shape = x.shape.with_channels(ends_[i] - starts_[i]);
      char* to = static_cast<char*>(call.output(i, shape, x.type()));
      if (!to || shape.elements() == 0) continue;
      const int64_t bytes = shape.channels() * element;
      copy.slices.push_back({static_cast<const char*>(x.data) + starts_[i] * element, to, bytes,
                             x.shape.channels() * element, bytes});
    }
    if (!copy.slices.empty()) call.launch_step(copy, 0);
  }

 private:
  std::vector<int64_t> starts_, ends_;
};

}  // namespace

std::unique_ptr<Operator> make_channel_concat(const Node& node) {
  return std::make_unique<ChannelConcat>(node);
}

std::unique_ptr<Operator> make_channel_gather(const Node& node) {
  return std::make_unique<ChannelGatherOp>(node);
}

std::unique_ptr<Operator> make_channel_insert(const Node& node) {
  return std::make_unique<ChannelInsert>(node);
}

std::unique_ptr<Operator> make_channel_split(const Node& node) {
  return std::make_unique<ChannelSplit>(node);
}

}  // namespace onnxfuse::ort

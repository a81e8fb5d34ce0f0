#include "ort/store.hpp"

#include "core/error.hpp"
#include "ops/conv_buffers.hpp"
#include "ort/epilogue.hpp"
#include "ort/window.hpp"

namespace onnxfuse::ort {

void Stored::apply_to(ConvProblem& problem) const {
  problem.store = store, problem.types.output = type, problem.output_gap = range.gap;
  problem.quantization.output = grid;
}

ConvOutput::ConvOutput(const Node& node)
    : destination_(node),
      kept_(read_channel(node, "kept_filters")),
      shuffle_(node.integers("shuffle", 1, kMaxWindowValue)),
      channels_first_(node.choice("output_layout", {"channels_last", "channels_first"}) == 1),
      grid_(read_grid(node, "output_grid")) {
  require(!grid_ || !rearranges(),
          "attribute output_grid takes no kept_filters, shuffle or output_layout");
  require(kept_ != 0, "attribute kept_filters is 0, but must be at least 1");
  require(!channels_first_ || !is_range(), "attribute output_start needs a channels-last output");
}

Stored ConvOutput::open(Call& call, const Shape& result, DataType type) const {
  Stored stored{.type = type, .shape = result, .grid = grid_.value_or(Grid{})};
  if (const Tensor like = call.optional_input("output_like")) {
    stored.type = like.type();
    require(stored.type == type || !is_range(),
            "attribute output_start needs an output of the weights' type");
  }
  require((stored.type == DataType::kUInt8) == grid_.has_value(),
          "attribute output_grid must be given when, and only when, output_like is uint8");

  Store& store = stored.store;
  int64_t channels = kept_.value_or(result.channels());
  require(channels <= result.channels(), "attribute kept_filters is ", channels,
          ", but the result has shape ", result);
  store.dropped = result.channels() - channels;
  const int rank = result.rank() - 2;
  for (int i = 0; i < rank; ++i) {
    const int64_t factor = axis_value(shuffle_, "shuffle", i, rank, 1);
    require(channels % factor == 0, "the product of attribute shuffle does not divide the ",
            result.channels() - store.dropped, " channels that are stored");
    require(factor == 1 || result[i + 1] <= kMaxAxisLength / factor, "spatial axis ", i,
            " of the output would be longer than ", kMaxAxisLength);
    store.shuffle[3 - rank + i] = factor, stored.shape[i + 1] *= factor, channels /= factor;
  }
  stored.shape = stored.shape.with_channels(channels);

  Shape shape = stored.shape;
  if (channels_first_) {
    shape[1] = channels;
    for (int i = 0; i < rank; ++i) shape[i + 2] = stored.shape[i + 1];
  }
  stored.range = destination_.open(call, shape, stored.type);
  store.channels_first = channels_first_ && channels > 1;  // with one, the layouts are the same
  stored.is_plain = store == Store{} && stored.type == type;
  // Along the last axis alone, a shuffle moves nothing in a dense tensor.
  if (store.shuffle[0] * store.shuffle[1] == 1 && !store.channels_first && !stored.range.gap)
    store.shuffle[2] = 1;
  return stored;
}

void store_result(Call& call, const void* result, const Shape& shape, DataType type,
                  const Stored& stored) {
  if (stored.is_plain) return copy_range(call, shape, type, {result}, stored.range);
  const FullShape sizes = shape.full();
  ResultStore step{{.types = {type, type, type}, .batch = sizes[0], .filters = sizes[4]},
                   result,
                   stored.range.data};
  for (int i = 0; i < 3; ++i) step.problem.axes[i].output = sizes[i + 1];
  stored.apply_to(step.problem);
  call.launch_step(step, 0, step.bytes());
}

}  // namespace onnxfuse::ort

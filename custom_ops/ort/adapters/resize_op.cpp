#include <utility>

#include "core/error.hpp"
#include "ops/resize.hpp"
#include "ort/channel_range.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

class SpatialResize final : public Operator {
 public:
  explicit SpatialResize(const Node& node)
      : linear_(node.choice("mode", {"nearest", "linear"}) == 1),
        coordinates_(Coordinates(
            node.choice("coordinate_transformation_mode",
                        {"half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"}))),
        rounding_(Rounding(node.choice(
            "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}))),
        scales_(node.floats("scales")),
        channels_first_(node.choice("layout", {"channels_last", "channels_first"}) == 1),
        activation_(read_clamp(node, "activation")),
        source_(node),
        residual_start_(read_channel(node, "residual_start")),
        destination_(node) {
    require(!channels_first_ || !(node.is_set("input_start") || destination_.is_range()),
            "a channel range needs the layout channels_last");
    for (const float scale : scales_)
      require(scale > 0 && scale <= kMaxAxisLength, "attribute scales holds ", scale,
              ", but its values must be above 0 and at most ", kMaxAxisLength);
  }

  void compute(Call& call) const override {
    Tensor x = call.input("X"), z = call.optional_input("Z");
    const Tensor sizes = call.optional_input("sizes");
    x.require_rank(3, kMaxRank);
    const int64_t x_gap = source_.narrow(x);
    require(z || (!residual_start_ && activation_ == Activation{}),
            "attributes residual_start and activation need the input Z");
    require(!z || !(channels_first_ || x.type() == DataType::kUInt8),
            "input Z needs floats in the layout channels_last");
    require(x.type() != DataType::kUInt8 || !linear_, "uint8 takes only mode nearest");
    const int rank = x.shape.rank() - 2;
    require(sizes.present == scales_.empty(),
            "exactly one of scales (floats) and sizes must be given");
    if (sizes)
      require(sizes.element_type == kInt64 && sizes.shape.rank() == 1 && sizes.shape[0] == rank,
              "sizes has shape ", sizes.shape, ", but must be int64 of shape [", rank, "]");
    else
      require(std::ssize(scales_) == rank, "attribute scales has ", scales_.size(),
              " values, but X has ", rank, " spatial axes");

    Resize resize{x.type(), linear_, coordinates_, rounding_, x.shape[0], x.shape.channels()};
    // Each plane of a channels-first tensor is a sample of one channel.
    if (channels_first_) resize.batch *= x.shape[1], resize.channels = 1;
    const int first = 1 + channels_first_;
    Shape shape = x.shape;
    for (int i = 0; i < rank; ++i) {
      const int64_t input = x.shape[first + i];
      require(input <= kMaxAxisLength, "spatial axis ", i, " of X has size ", input,
              ", but the limit is ", kMaxAxisLength);
      // The product is taken in float32, as ONNX Runtime's Resize takes it.
      const int64_t output =
          sizes ? static_cast<const int64_t*>(sizes.data)[i] : int64_t(scales_[i] * float(input));
      require(output >= 0 && output <= kMaxAxisLength, "spatial axis ", i, " of Y would have size ",
              output, ", but must have from 0 to ", kMaxAxisLength);
      require(input > 0 || output == 0, "spatial axis ", i, " of X has size 0, so Y's cannot have ",
              output);
      const float scale = !sizes ? scales_[i] : input ? float(output) / float(input) : 1;
      resize.axes[3 - rank + i] = {int(input), int(output), scale};
      shape[first + i] = output;
    }
    // ONNX Runtime's Resize is a copy when the shape stays the same, whatever the scales.
    if (shape == x.shape)
      for (ResizeAxis& axis : resize.axes) axis.scale = 1;

    const int64_t z_gap = narrow(z, residual_start_, shape.channels());
    Pointwise sum = bind_epilogue(call, {{}, activation_, Residual::kAdd}, shape, resize.type, z);
    require(sum.output_shape.channels() == shape.channels(), "Z has shape ", z.shape,
            ", but cannot have more channels than X");
    const Range<void> y = destination_.open(call, sum.output_shape, resize.type);
    if (!y.data) return;
    resize.input = x.data, resize.output = y.data;
    resize.input_gap = x_gap, resize.output_gap = y.gap;
    resize.residual = z.data, resize.residual_gap = z_gap, resize.clamp = Clamp(activation_);
    const auto fits = [&](const void* data, int64_t gap) {
      return is_in_vectors({data, gap}, resize.channels, resize.type);
    };
    const bool is_one_step = call.device() && (!z || z.shape == shape) && fits(x.data, x_gap) &&
                             fits(z.data, z_gap) && fits(y.data, y.gap);
    if (is_one_step) return launch(call, resize, x.shape, shape);
    run_in_steps(call, resize, x.shape, sum);
  }

 private:
  void launch(Call& call, const Resize& resize, const Shape& from, const Shape& to) const {
    const double results = double(to.elements());
    call.launch_step(
        resize, linear_ ? results * (2 << (to.rank() - 2)) : 0,
        (double(from.elements()) + results * (resize.residual ? 2 : 1)) * size_of(resize.type));
  }

  // A range is copied, and a sum is a step of its own.
  void run_in_steps(Call& call, Resize resize, const Shape& from, Pointwise sum) const {
    const Shape& to = sum.input_shape;
    const int64_t element = size_of(resize.type);
    const Range<void> y{resize.output, std::exchange(resize.output_gap, 0)};
    const Scratch before = call.scratch(resize.input_gap ? from.elements() * element : 0);
    const Scratch after = call.scratch(y.gap || resize.residual ? to.elements() * element : 0);
    if (before) {
      copy_range(call, from, resize.type, {resize.input, resize.input_gap}, {before.get()});
      resize.input = before.get(), resize.input_gap = 0;
    }
    if (after) resize.output = after.get();
    resize.residual = nullptr, sum.residual_gap = std::exchange(resize.residual_gap, 0);
    launch(call, resize, from, to);
    sum.input = after.get(), sum.output = y.data, sum.output_gap = y.gap;
    if (sum.residual)
      call.launch_step(sum, double(sum.output_shape.elements()));
    else if (after)
      copy_range(call, to, resize.type, {after.get()}, y);
  }

  bool linear_;
  Coordinates coordinates_;
  Rounding rounding_;
  std::vector<float> scales_;
  bool channels_first_;
  Activation activation_;
  Source source_;
  std::optional<int64_t> residual_start_;
  Destination destination_;
};

}  // namespace

std::unique_ptr<Operator> make_spatial_resize(const Node& node) {
  return std::make_unique<SpatialResize>(node);
}

}  // namespace onnxfuse::ort

#include "core/error.hpp"
#include "ops/resize.hpp"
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
        channels_first_(node.choice("layout", {"channels_last", "channels_first"}) == 1) {
    for (const float scale : scales_)
      require(scale > 0 && scale <= kMaxAxisLength, "attribute scales holds ", scale,
              ", but its values must be above 0 and at most ", kMaxAxisLength);
  }

  void compute(Call& call) const override {
    const Tensor x = call.input("X"), sizes = call.optional_input("sizes");
    x.require_rank(3, kMaxRank);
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
    resize.input = x.data;
    resize.output = call.output(0, shape, resize.type);
    if (const int64_t elements = shape.elements())
      call.launch_step(resize, linear_ ? double(elements) * (2 << rank) : 0);
  }

 private:
  bool linear_;
  Coordinates coordinates_;
  Rounding rounding_;
  std::vector<float> scales_;
  bool channels_first_;
};

}  // namespace

std::unique_ptr<Operator> make_spatial_resize(const Node& node) {
  return std::make_unique<SpatialResize>(node);
}

}  // namespace onnxfuse::ort

// QuantizedConv and Requantize.
#include "core/error.hpp"
#include "ops/bytes/borders.hpp"
#include "ops/bytes/requantize.hpp"
#include "ort/channel_range.hpp"
#include "ort/convolution.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

constexpr const char* kShortcutInputs[] = {"shortcut", "shortcut_W", "shortcut_B",
                                           "shortcut_W_scale"};

// Bytes on the node's `output_grid`, or else float16.
DataType output_type(Call& call, const std::optional<Grid>& grid) {
  const Tensor like = call.optional_input("output_like");
  require(like.present != grid.has_value(),
          "exactly one of input output_like and attribute output_grid must be given");
  return grid ? DataType::kUInt8 : DataType::kFloat16;
}

const void* vector_input(Call& call, const char* name, DataType type, const Shape& shape) {
  const Tensor vector = call.input(name);
  vector.require_type(type);
  require(vector.shape == shape, name, " has shape ", vector.shape, ", but must be ", shape);
  return vector.data;
}

class QuantizedConv final : public Convolution {
 public:
  explicit QuantizedConv(const Node& node)
      : Convolution(node),
        geometry_(node, false),
        epilogue_{read_activation(node, "activation"), read_clamp(node, "activation2")},
        before_(read_bounds(node, "sum_bounds")),
        after_(read_bounds(node, "activation_bounds")),
        residual_grid_(read_grid(node, "residual_grid")),
        output_grid_(read_grid(node, "output_grid")),
        pad_value_(node.integer("pad_value").value_or(0)),
        summed_(node.flag("shortcut_summed")),
        constants_(node, {"W", "B", "W_scale", "border_B", "shortcut_W", "shortcut_B",
                          "shortcut_W_scale"}),
        shortcut_(node),
        input_start_(read_channel(node, "input_start")),
        residual_start_(read_channel(node, "residual_start")),
        destination_(node) {
    require(epilogue_.is_common(),
            "activation must be Identity, Relu, Clip, LeakyRelu, Silu, HardSwish or Gelu");
    require(pad_value_ >= 0 && pad_value_ <= 255, "attribute pad_value is ", pad_value_,
            ", but must be from 0 to 255");
    require(output_grid_ || !destination_.is_range(), "attribute output_start needs output_grid");
  }

  void enqueue(Call& call, Convolver& convolver) const override {
    using enum Operand;
    Tensor x = call.input("X"), z = call.optional_input("Z");
    const Tensor w = call.input("W");
    x.require_type(DataType::kUInt8), w.require_type(DataType::kInt8);
    x.require_rank(3, kMaxRank), w.require_rank(x.shape.rank(), x.shape.rank());
    ConvProblem problem{
        .types = {DataType::kUInt8, DataType::kInt8, output_type(call, output_grid_)},
        .constant_weights = constants_.hold(call),
        .epilogue = epilogue_,
        .quantization = {residual_grid_.value_or(Grid{}), output_grid_.value_or(Grid{}), before_,
                         after_, pad_value_ != 0, summed_}};
    problem.input_gap =
        narrow(x, input_start_, std::min(w.shape.channels(), kMaxAxisLength) * geometry_.groups());
    const Shape shape = geometry_.fit(x.shape, w, problem);

    const int64_t sizes[] = {border_rows(problem), problem.filters};
    const Shape table(sizes), row({sizes + 1, 1});
    std::optional<Step> side;
    const auto is_given = [&](const char* name) { return call.has_input(name); };
    if (summed_ || std::ranges::any_of(kShortcutInputs, is_given)) {
      require(!z, "a shortcut takes the place of Z");
      std::tie(side, z) = shortcut_.bind(call, problem, shape.rank());
      require(z.shape == shape, "the shortcut's result has shape ", z.shape, ", but must be ",
              shape);
    }
    if (summed_) {
      require(!is_given("shortcut_B") && !is_given("shortcut_W_scale") && !residual_grid_,
              "with shortcut_summed there is no shortcut_B, shortcut_W_scale or residual_grid");
      z = {};
    } else if (side) {
      side->buffers[kB] = vector_input(call, "shortcut_B", DataType::kInt32, row);
      side->buffers[kWScale] = vector_input(call, "shortcut_W_scale", DataType::kFloat32, row);
    }
    require(z.present == residual_grid_.has_value() && (call.has_input("Z") || !residual_start_),
            "attributes residual_grid and residual_start go with the input Z, which needs the "
            "first, as does a shortcut");
    if (z) {
      z.require_type(DataType::kUInt8);
      problem.epilogue.residual = Residual::kAdd;
      problem.residual_gap = narrow(z, residual_start_, problem.filters);
      require(z.shape == shape, "Z has shape ", z.shape, ", but must be ", shape);
    }
    ConvBuffers buffers;
    buffers[kX] = x.data, buffers[kW] = w.data, buffers[kZ] = z.data;
    buffers[kWScale] = vector_input(call, "W_scale", DataType::kFloat32, row);
    buffers[kB] = vector_input(call, "B", DataType::kInt32, row);
    require(call.has_input("border_B") == (pad_value_ != 0),
            "input border_B must be given when, and only when, pad_value is not 0");
    if (pad_value_) {
      require(has_border_rows(problem), "with a pad_value, no pad may exceed half the window");
      buffers[kBorderB] = vector_input(call, "border_B", DataType::kInt32, table);
    }
    const Range<void> y = destination_.open(call, shape, problem.types.output);
    if (!y.data) return;
    buffers[kY] = y.data, problem.output_gap = y.gap;
    Block block(problem, buffers);
    if (side) {
      add_shortcut(block, side->layer.channels, side->layer.axes);
      block.steps.front().buffers = side->buffers;
    }
    convolver.waiting.push_back({std::move(block)});
  }

 private:
  ConvGeometry geometry_;
  Epilogue epilogue_;
  Clamp before_, after_;
  std::optional<Grid> residual_grid_, output_grid_;
  int64_t pad_value_;
  bool summed_;
  ConstantInputs constants_;
  Shortcut shortcut_;
  std::optional<int64_t> input_start_, residual_start_;
  Destination destination_;
};

class RequantizeOperator final : public Operator {
 public:
  explicit RequantizeOperator(const Node& node)
      : input_grid_(read_grid(node, "input_grid")),
        output_grid_(read_grid(node, "output_grid")),
        clamp_(read_clamp(node, "activation")),
        source_(node),
        destination_(node) {
    require(input_grid_ || output_grid_, "it has neither an input_grid nor an output_grid");
    require(output_grid_ || !destination_.is_range(), "attribute output_start needs output_grid");
  }

  void compute(Call& call) const override {
    Tensor x = call.input("X");
    x.require_rank(2, kMaxRank);
    require((x.type() == DataType::kUInt8) == input_grid_.has_value(),
            "attribute input_grid must be given when, and only when, X is uint8");
    const int64_t gap = source_.narrow(x);
    const DataType type = output_type(call, output_grid_);
    const Range<void> y = destination_.open(call, x.shape, type);
    if (!y.data) return;
    const Requantize step{x.type(),
                          type,
                          input_grid_.value_or(Grid{}),
                          output_grid_.value_or(Grid{}),
                          clamp_,
                          x.shape.with_channels(1).elements(),
                          x.shape.channels(),
                          x.data,
                          y.data,
                          gap,
                          y.gap};
    call.launch_step(step, 0, step.bytes());
  }

 private:
  std::optional<Grid> input_grid_, output_grid_;
  Clamp clamp_;
  Source source_;
  Destination destination_;
};

}  // namespace

std::unique_ptr<Operator> make_quantized_conv(const Node& node) {
  return std::make_unique<QuantizedConv>(node);
}

std::unique_ptr<Operator> make_requantize(const Node& node) {
  return std::make_unique<RequantizeOperator>(node);
}

}  // namespace onnxfuse::ort

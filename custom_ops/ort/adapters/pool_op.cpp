// Pool and GlobalPool.
#include <algorithm>

#include "core/error.hpp"
#include "ops/pooling/prepared_mean.hpp"
#include "ort/channel_range.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"
#include "ort/window.hpp"

namespace onnxfuse::ort {
namespace {

PoolMode read_mode(const Node& node) {
  require(node.text("mode").has_value(), "attribute mode is missing");
  return PoolMode(node.choice("mode", {"max", "average"}));
}

class PoolOperator final : public Operator {
 public:
  explicit PoolOperator(const Node& node)
      : mode_(read_mode(node)),
        window_(node),
        kernel_(node.integers("kernel_shape", 1, kMaxWindowValue)),
        ceil_mode_(node.flag("ceil_mode")),
        count_pads_(node.flag("count_include_pad")),
        count_overhang_(node.flag("count_overhang")),
        input_activation_(read_clamp(node, "input_activation")),
        source_(node),
        destination_(node) {
    require(!kernel_.empty(), "attribute kernel_shape is missing");
    require(!count_overhang_ || (count_pads_ && !ceil_mode_),
            "attribute count_overhang needs count_include_pad, and no ceil_mode");
  }

  void compute(Call& call) const override {
    Tensor x = call.input("X");
    x.require_rank(3, kMaxRank);
    require(x.type() != DataType::kUInt8 || mode_ == PoolMode::kMax, "uint8 takes only mode max");
    const int64_t gap = source_.narrow(x);
    Pool pool{.type = x.type(), .mode = mode_, .batch = x.shape[0], .channels = x.shape.channels()};
    const int rank = x.shape.rank() - 2;
    Shape shape = x.shape;
    double taps = 1;
    for (int i = 0; i < rank; ++i) {
      const int64_t kernel = axis_value(kernel_, "kernel_shape", i, rank, 1);
      const auto axis = window_.slide_pool(i, rank, x.shape[i + 1], kernel, ceil_mode_);
      require(axis.output >= 0, "X has shape ", x.shape,
              ", which is too small for the window on spatial axis ", i);
      int64_t counted_end = axis.input + (count_pads_ ? axis.trailing_pad : 0);
      if (count_overhang_)
        counted_end = std::max(counted_end, (kernel - 1) * axis.dilation + 1 - axis.pad);
      // These sizes are all bounded by kMaxAxisLength and kMaxWindowValue.
      pool.axes[3 - rank + i] = {int(axis.input),
                                 int(axis.output),
                                 int(axis.kernel),
                                 int(axis.stride),
                                 int(axis.dilation),
                                 int(axis.pad),
                                 int(count_pads_ ? -axis.pad : 0),
                                 int(counted_end)};
      shape[i + 1] = axis.output;
      taps *= double(kernel);
    }
    const float* scale = channel_input(call, "input_scale", pool.channels);
    const float* shift = channel_input(call, "input_shift", pool.channels);
    const bool prepares = scale || shift || input_activation_ != Activation{};
    require(!prepares || pool.type != DataType::kUInt8, "uint8 takes no prologue");
    const Range<void> y = destination_.open(call, shape, pool.type);
    if (!y.data) return;
    pool.input = x.data, pool.input_gap = gap;
    pool.output = y.data, pool.output_gap = y.gap;
    const Work work{taps * double(shape.elements()), "", pool.bytes()};
    const PreparedMean mean{pool, scale, shift, Clamp(input_activation_)};
    if (prepares && call.device() && mean.has_kernel())
      return call.launch([&] { return run_on_gpu(mean, *call.device(), call.stream()); },
                         [&] { return work; });
    const Scratch prepared = prepares ? prepare(call, mean, x.shape) : Scratch{};
    if (prepared) pool.input = prepared.get(), pool.input_gap = 0;
    call.launch_step(pool, work.flops, work.bytes);
  }

 private:
  // The prologue as a step of its own.
  Scratch prepare(Call& call, const PreparedMean& mean, const Shape& shape) const {
    Scratch result = call.scratch(shape.elements() * size_of(mean.pool.type));
    const Pointwise step{.type = mean.pool.type,
                         .input_shape = shape,
                         .residual_shape = shape,
                         .output_shape = shape,
                         .epilogue = {.first = input_activation_},
                         .input = mean.pool.input,
                         .multiplier = {mean.scale, shape.channels() == 1},
                         .bias = {mean.shift, shape.channels() == 1},
                         .output = result.get(),
                         .input_gap = mean.pool.input_gap};
    if (result) call.launch_step(step, double(shape.elements()));
    return result;
  }

  PoolMode mode_;
  Window window_;
  std::vector<int64_t> kernel_;
  bool ceil_mode_, count_pads_, count_overhang_;
  Activation input_activation_;
  Source source_;
  Destination destination_;
};

class GlobalPoolOperator final : public Operator {
 public:
  explicit GlobalPoolOperator(const Node& node) : mode_(read_mode(node)) {}

  void compute(Call& call) const override {
    const Tensor x = call.input("X");
    x.require_rank(3, kMaxRank);
    const auto [batch, depth, height, width, channels] = x.shape.full();
    GlobalPool pool{x.type(), mode_, batch, depth * height * width, channels, x.data};
    Shape shape = x.shape;
    for (int axis = 1; axis < shape.rank() - 1; ++axis) shape[axis] = 1;
    pool.output = call.output(0, shape, pool.type);
    if (shape.elements() == 0) return;
    require(pool.area >= 1, "X has shape ", x.shape, ", which leaves nothing to pool");
    call.launch_step(pool, double(x.shape.elements()));
  }

 private:
  PoolMode mode_;
};

}  // namespace

std::unique_ptr<Operator> make_pool(const Node& node) {
  return std::make_unique<PoolOperator>(node);
}

std::unique_ptr<Operator> make_global_pool(const Node& node) {
  return std::make_unique<GlobalPoolOperator>(node);
}

}  // namespace onnxfuse::ort

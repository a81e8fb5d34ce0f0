// FusedConv, FusedConvTranspose and FusedGemm: attributes and tensors to a ConvProblem.
#include <algorithm>

#include "conv/planner.hpp"
#include "core/error.hpp"
#include "ops/cpu_conv.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"
#include "ort/window.hpp"

namespace onnxfuse::ort {
namespace {

enum class Form { kConv, kTranspose, kGemm };

bool all_aligned(const ConvBuffers& b) {
  const EpilogueBuffers& e = b.epilogue;
  uintptr_t bits = 0;
  for (const void* address : std::initializer_list<const void*>{
           b.input, b.weights, b.input_scale, b.input_shift, b.input_gate, b.output, e.bias,
           e.residual, e.scale, e.shift, e.slope, e.slope2})
    bits |= reinterpret_cast<uintptr_t>(address);
  return bits % 16 == 0;
}

// The bits of BroadcastAxis follow the order of FullShape.
int broadcast_axes(const Shape& residual, const Shape& output) {
  const FullShape from = residual.full(), to = output.full();
  int axes = 0;
  for (int axis = 0; axis < kMaxRank; ++axis) axes |= (from[axis] != to[axis]) << axis;
  return axes;
}

Work describe(const ConvProblem& problem) {
  const int64_t pixels = problem.transposed ? problem.input_pixels() : problem.output_pixels();
  return {2.0 * pixels * problem.filters * problem.taps() * problem.group_channels(),
          to_text(problem)};
}

class FusedConv final : public Operator {
 public:
  FusedConv(const Node& node, Form form)
      : form_(form),
        window_(node),
        epilogue_(read_epilogue(node)),
        allow_tf32_(node.choice("math", {"tf32", "fp32"}) == 0),
        planner_(node.texts("tuning")) {
    for (size_t input = 0; input <= kInputGate; ++input) constant_[input] = node.is_constant(input);
    if (form == Form::kGemm) return;
    groups_ = node.integer("group").value_or(1);
    require(groups_ >= 1, "attribute group is ", groups_, ", but must be at least 1");
    channels_first_ = node.choice("input_layout", {"channels_last", "channels_first"}) == 1;
    input_activation_ = read_activation(node, "input_activation");
    require(input_activation_.kind != ActivationKind::kPRelu, "input_activation cannot be PRelu");
    if (form != Form::kTranspose) return;
    require(!window_.pads_automatically(), "attribute auto_pad is set, but this op has none");
    output_padding_ = node.integers("output_padding", 0, kMaxWindowValue);
  }

  void compute(Call& call) const override {
    const Tensor x = call.input(kX, "X"), w = call.input(kW, "W");
    ConvProblem problem;
    problem.type = w.type();
    problem.input_type = x.type();
    if (form_ == Form::kGemm || problem.input_type != DataType::kFloat32)
      x.require_type(problem.type);
    problem.allow_tf32 = allow_tf32_ || problem.type != DataType::kFloat32;
    const Shape shape =
        form_ == Form::kGemm ? shape_gemm(x, w, problem) : shape_conv(x, w, problem);

    ConvBuffers buffers{.input = x.data, .weights = w.data};
    if (form_ != Form::kGemm) bind_prologue(call, shape, problem, buffers);
    Pointwise tail = bind_epilogue(call, epilogue_, shape, problem.type);
    tail.output = call.output(0, tail.output_shape, problem.type);
    if (tail.output_shape.elements() == 0) return;

    problem.epilogue.first = tail.epilogue.first;
    buffers.epilogue.bias = tail.bias.values;
    buffers.epilogue.slope = tail.slope.values;
    if (tail.output_shape == shape) {
      problem.epilogue = tail.epilogue;
      problem.residual_broadcast = broadcast_axes(tail.residual_shape, shape);
      buffers.epilogue.residual = tail.residual;
      buffers.epilogue.slope2 = tail.slope2.values;
      buffers.epilogue.scale = tail.scale.values;
      buffers.epilogue.shift = tail.shift.values;
      buffers.output = tail.output;
      return convolve(call, problem, buffers);
    }

    // Z is the larger operand, so the steps from Z on run over its shape, as a second kernel.
    const Scratch partial = call.scratch(shape.elements() * size_of(problem.type));
    tail.input = buffers.output = partial.get();
    convolve(call, problem, buffers);
    tail.epilogue.first = {};
    tail.bias = tail.slope = {};
    call.launch_step(tail, double(tail.output_shape.elements()));
  }

 private:
  // Both fill in the problem's sizes, and return the shape of the product.
  Shape shape_gemm(const Tensor& x, const Tensor& w, ConvProblem& problem) const {
    x.require_rank(2, kMaxRank);
    w.require_rank(2, 2);
    require(x.shape.channels() == w.shape[1] && w.shape[1] >= 1, "X has shape ", x.shape, " and W ",
            w.shape, ", but their last axes must be equal and not empty");
    const FullShape sizes = x.shape.full();
    problem.batch = sizes[0];
    for (int i = 0; i < 3; ++i) problem.axes[i].input = problem.axes[i].output = sizes[i + 1];
    problem.channels = w.shape[1];
    problem.filters = w.shape[0];
    return x.shape.with_channels(problem.filters);
  }

  Shape shape_conv(const Tensor& x, const Tensor& w, ConvProblem& problem) const {
    x.require_rank(3, kMaxRank);
    w.require_rank(x.shape.rank(), x.shape.rank());
    problem.channels_first_input = channels_first_;
    problem.transposed = form_ == Form::kTranspose;
    problem.batch = x.shape[0];
    problem.channels = channels_first_ ? x.shape[1] : x.shape.channels();
    problem.filters = w.shape[0];
    problem.groups = groups_;
    require(problem.channels >= 1 && problem.channels % groups_ == 0 &&
                problem.filters % groups_ == 0 && w.shape.channels() == problem.group_channels(),
            "X has shape ", x.shape, ", W ", w.shape, " and group is ", groups_,
            ", but W must be [K, kernel..., C / group], with C and K multiples of group");
    const int rank = x.shape.rank() - 2;
    Shape shape = x.shape.with_channels(problem.filters);
    for (int i = 0; i < rank; ++i) {
      const int64_t input = x.shape[i + 1 + channels_first_], kernel = w.shape[i + 1];
      const Axis axis =
          problem.transposed
              ? window_.spread(i, rank, input, kernel,
                               axis_value(output_padding_, "output_padding", i, rank, 0))
              : window_.slide(i, rank, input, kernel);
      require(axis.output >= 1, "X has shape ", x.shape, " and W ", w.shape,
              ", which leaves no output on spatial axis ", i);
      problem.axes[3 - rank + i] = axis;
      shape[i + 1] = axis.output;
    }
    return shape;
  }

  void bind_prologue(Call& call, const Shape& shape, ConvProblem& problem,
                     ConvBuffers& buffers) const {
    buffers.input_scale = channel_input(call, kInputScale, "input_scale", problem.channels);
    buffers.input_shift = channel_input(call, kInputShift, "input_shift", problem.channels);
    const Tensor gate = call.optional_input(kInputGate, "input_gate");
    problem.prologue = {buffers.input_scale || buffers.input_shift, gate.present,
                        input_activation_};
    if (!gate) return;
    gate.require_type(problem.type);
    Shape expected = shape.with_channels(problem.channels);
    for (int axis = 1; axis < shape.rank() - 1; ++axis) expected[axis] = 1;
    require(gate.shape == expected, "input_gate has shape ", gate.shape, ", but must be ",
            expected);
    buffers.input_gate = gate.data;
  }

  bool has_constant_weights(const ConvBuffers& b) const {
    const EpilogueBuffers& e = b.epilogue;
    const auto constant = [&](Input input, const void* data) { return !data || constant_[input]; };
    return constant_[kW] && constant(kB, e.bias) && constant(kScale, e.scale) &&
           constant(kShift, e.shift) && constant(kSlope, e.slope) && constant(kSlope2, e.slope2) &&
           constant(kInputScale, b.input_scale) && constant(kInputShift, b.input_shift);
  }

  void convolve(Call& call, ConvProblem& problem, ConvBuffers& buffers) const {
    problem.constant_weights = has_constant_weights(buffers);
    problem.aligned = all_aligned(buffers);
    const auto work = [&] { return describe(problem); };
    if (!call.device()) return call.launch([&] { return run_on_cpu(problem, buffers); }, work);
    const ConvPlan plan = planner_.plan(problem, *call.device());
    const Scratch workspace = call.scratch(plan.workspace_bytes());
    buffers.workspace = workspace.get();
    call.launch(
        [&]() -> std::string_view {
          plan.run(buffers, call.stream());
          return plan.kernel_name();
        },
        work);
  }

  Form form_;
  Window window_;
  Epilogue epilogue_;
  bool allow_tf32_;
  mutable ConvPlanner planner_;
  bool constant_[kInputGate + 1] = {};
  int64_t groups_ = 1;
  bool channels_first_ = false;
  Activation input_activation_;
  std::vector<int64_t> output_padding_;
};

}  // namespace

std::unique_ptr<Operator> make_fused_conv(const Node& node) {
  return std::make_unique<FusedConv>(node, Form::kConv);
}

std::unique_ptr<Operator> make_fused_conv_transpose(const Node& node) {
  return std::make_unique<FusedConv>(node, Form::kTranspose);
}

std::unique_ptr<Operator> make_fused_gemm(const Node& node) {
  return std::make_unique<FusedConv>(node, Form::kGemm);
}

}  // namespace onnxfuse::ort

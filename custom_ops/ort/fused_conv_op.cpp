// FusedConv, FusedConvTranspose and FusedGemm: attributes and tensors to a ConvProblem.
#include "core/error.hpp"
#include "ort/channel_range.hpp"
#include "ort/convolution.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {
namespace {

enum class Form { kConv, kTranspose, kGemm };

// The bits of BroadcastAxis follow the order of FullShape.
int broadcast_axes(const Shape& residual, const Shape& output) {
  const FullShape from = residual.full(), to = output.full();
  int axes = 0;
  for (int axis = 0; axis < kMaxRank; ++axis) axes |= (from[axis] != to[axis]) << axis;
  return axes;
}

// Fills in the problem's sizes, and returns the shape of the product.
Shape fit_gemm(const Tensor& x, const Tensor& w, ConvProblem& problem) {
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

// One run of a node, as it is filled in.
struct Job {
  Call& call;
  Convolver convolver;
  ConvProblem problem;
  ConvBuffers buffers;
  Shape shape;  // of the product

  void* scratch(const Shape& tensor) {
    return convolver.scratch(tensor.elements() * size_of(problem.type));
  }
};

class FusedConv final : public Operator {
 public:
  FusedConv(const Node& node, Form form)
      : form_(form),
        geometry_(node, form == Form::kTranspose),
        epilogue_(read_epilogue(node)),
        allow_tf32_(node.choice("math", {"tf32", "fp32"}) == 0),
        constants_(node,
                   {kW, kB, kScale, kShift, kSlope, kSlope2, kInputScale, kInputShift, kShortcutW}),
        planner_(node.texts("tuning")),
        input_start_(read_channel(node, "input_start")),
        residual_start_(read_channel(node, "residual_start")),
        destination_(node, kDestination),
        shortcut_strides_(node.integers("shortcut_strides", 1, kMaxWindowValue)),
        pool_window_(node, "pool_"),
        pool_kernel_(node.integers("pool_kernel_shape", 1, kMaxWindowValue)),
        pool_ceil_mode_(node.flag("pool_ceil_mode")) {
    if (form == Form::kGemm) {
      require(!input_start_ && !residual_start_ && !destination_.is_range() && pool_kernel_.empty(),
              "it has a channel range or a pool, but this op takes neither");
      return;
    }
    channels_first_ = node.choice("input_layout", {"channels_last", "channels_first"}) == 1;
    input_activation_ = read_activation(node, "input_activation");
    require(input_activation_.kind != ActivationKind::kPRelu, "input_activation cannot be PRelu");
    require(!channels_first_ || !input_start_, "attribute input_start needs a channels-last X");
    require(pool_kernel_.empty() || !destination_.is_range(),
            "attributes pool_kernel_shape and output_start are both set");
  }

  void compute(Call& call) const override {
    Job job{call, {call, planner_}};
    ConvProblem& problem = job.problem;
    bind_operands(job);
    const Tensor z = call.has_input(kShortcutX) || call.has_input(kShortcutW) ? bind_shortcut(job)
                                                                              : bind_residual(job);
    Pointwise tail = bind_epilogue(call, epilogue_, job.shape, problem.type, z);
    const Shape shape = pool_kernel_.empty() ? tail.output_shape : fit_pool(job, z);
    const Range<void> y = destination_.open(call, shape, problem.type);
    if (!y.data) return;

    EpilogueBuffers& vectors = job.buffers.epilogue;
    problem.epilogue.first = tail.epilogue.first;
    vectors.bias = tail.bias.values;
    vectors.slope = tail.slope.values;
    if (tail.output_shape == job.shape) {
      problem.epilogue = tail.epilogue;
      problem.residual_broadcast = broadcast_axes(tail.residual_shape, job.shape);
      vectors.residual = tail.residual;
      vectors.slope2 = tail.slope2.values;
      vectors.scale = tail.scale.values;
      vectors.shift = tail.shift.values;
      job.buffers.output = y.data, problem.output_gap = y.gap;
      return job.convolver.run(problem, job.buffers);
    }

    // Z is the larger operand, so the steps from Z on run over its shape, as a second kernel.
    tail.input = job.buffers.output = job.scratch(job.shape);
    job.convolver.run(problem, job.buffers);
    tail.epilogue.first = {};
    tail.bias = tail.slope = {};
    tail.output = y.gap ? job.scratch(shape) : y.data;
    call.launch_step(tail, double(shape.elements()));
    if (y.gap) copy_range(call, shape, problem.type, {tail.output}, y);
  }

 private:
  void bind_operands(Job& job) const {
    Tensor x = job.call.input(kX, "X");
    const Tensor w = job.call.input(kW, "W");
    ConvProblem& problem = job.problem;
    problem.type = w.type();
    problem.input_type = x.type();
    if (form_ == Form::kGemm || problem.input_type != DataType::kFloat32)
      x.require_type(problem.type);
    problem.allow_tf32 = allow_tf32_ || problem.type != DataType::kFloat32;
    problem.constant_weights = constants_.hold(job.call);
    problem.channels_first_input = channels_first_;
    if (form_ == Form::kGemm) {
      job.shape = fit_gemm(x, w, problem);
    } else {
      x.require_rank(3, kMaxRank);
      w.require_rank(x.shape.rank(), x.shape.rank());
      problem.input_gap = narrow(x, input_start_,
                                 std::min(w.shape.channels(), kMaxAxisLength) * geometry_.groups());
      job.shape = geometry_.fit(x.shape, w, problem);
      bind_prologue(job);
    }
    job.buffers.input = x.data, job.buffers.weights = w.data;
  }

  void bind_prologue(Job& job) const {
    auto& [call, convolver, problem, buffers, shape] = job;
    buffers.input_scale = channel_input(call, kInputScale, "input_scale", problem.channels);
    buffers.input_shift = channel_input(call, kInputShift, "input_shift", problem.channels);
    const Tensor gate = gate_input(call, shape.with_channels(problem.channels), problem.type);
    problem.prologue = {buffers.input_scale || buffers.input_shift, gate.present,
                        input_activation_};
    buffers.input_gate = gate.data;
  }

  // Z, cut to its range. One that turns out to broadcast is made dense first.
  Tensor bind_residual(Job& job) const {
    Tensor z = job.call.optional_input(kZ, "Z");
    require(z.present || !residual_start_, "attribute residual_start needs the input Z");
    const int64_t gap = narrow(z, residual_start_, job.problem.filters);
    if (gap == 0 || z.shape == job.shape) {
      job.problem.residual_gap = gap;
      return z;
    }
    z.require_type(job.problem.type);
    void* dense = job.scratch(z.shape);
    copy_range(job.call, z.shape, z.type(), {z.data, gap}, {dense});
    z.data = dense;
    return z;
  }

  // Nothing if the shortcut becomes part of the problem. One that turns out to broadcast is
  // computed here, and returned as Z.
  Tensor bind_shortcut(Job& job) const {
    auto& [call, convolver, problem, buffers, shape] = job;
    require(!call.has_input(kZ) && !residual_start_ && epilogue_.residual == Residual::kAdd,
            "a shortcut takes the place of Z, and can only be added");
    const Tensor x = call.input(kShortcutX, "shortcut"), w = call.input(kShortcutW, "shortcut_W");
    x.require_type(problem.type), x.require_rank(shape.rank(), shape.rank());
    const int rank = shape.rank() - 2;
    Shortcut shortcut{x.shape.channels()};
    Tensor z{"the shortcut's result", true, x.element_type, x.shape.with_channels(problem.filters)};
    Shape filter = x.shape;
    filter[0] = problem.filters;
    for (int i = 0; i < rank; ++i) {
      const int64_t size = x.shape[i + 1],
                    stride = axis_value(shortcut_strides_, "shortcut_strides", i, rank, 1);
      require(size >= 1 && size <= kMaxAxisLength && shortcut.channels >= 1, "shortcut has shape ",
              x.shape, ", but its sizes must be from 1 to ", kMaxAxisLength);
      z.shape[i + 1] = (size - 1) / stride + 1, filter[i + 1] = 1;
      shortcut.axes[3 - rank + i] = {size, z.shape[i + 1], 1, stride};
    }
    w.require_type(problem.type);
    require(w.shape == filter, "shortcut_W has shape ", w.shape, ", but must be ", filter);
    problem.shortcut = shortcut;
    buffers.shortcut_input = x.data, buffers.shortcut_weights = w.data;
    if (z.shape == shape) return {};

    ConvProblem alone = shortcut_alone(problem);
    alone.batch = x.shape[0], problem.shortcut = {};
    void* result = job.scratch(z.shape);
    if (result) convolver.run(alone, {.input = x.data, .weights = w.data, .output = result});
    z.data = result;
    return z;
  }

  Shape fit_pool(Job& job, const Tensor& z) const {
    require(!z && !job.problem.shortcut.channels, "a node with a pool takes no Z and no shortcut");
    const int rank = job.shape.rank() - 2;
    Shape shape = job.shape;
    for (int i = 0; i < rank; ++i) {
      const int64_t kernel = axis_value(pool_kernel_, "pool_kernel_shape", i, rank, 1);
      const Axis axis = pool_window_.slide_pool(i, rank, shape[i + 1], kernel, pool_ceil_mode_);
      require(axis.output >= 0, "the product has shape ", job.shape,
              ", which is too small for the pool on spatial axis ", i);
      job.problem.pool[3 - rank + i] = axis, shape[i + 1] = axis.output;
    }
    return shape;
  }

  Form form_;
  ConvGeometry geometry_;
  Epilogue epilogue_;
  bool allow_tf32_;
  ConstantInputs constants_;
  mutable ConvPlanner planner_;
  bool channels_first_ = false;
  Activation input_activation_;
  std::optional<int64_t> input_start_, residual_start_;
  Destination destination_;
  std::vector<int64_t> shortcut_strides_;
  Window pool_window_;
  std::vector<int64_t> pool_kernel_;
  bool pool_ceil_mode_;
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

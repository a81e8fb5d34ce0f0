// FusedConv, FusedConvTranspose and FusedGemm: attributes and tensors to a Block.
#include "core/error.hpp"
#include "ort/channel_range.hpp"
#include "ort/convolution.hpp"
#include "ort/epilogue.hpp"
#include "ort/norm.hpp"
#include "ort/operator.hpp"
#include "ort/store.hpp"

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
  Convolver& convolver;
  ConvProblem problem;
  ConvBuffers buffers;
  Shape shape;  // of the product
  std::optional<Step> shortcut;
  Axis pool[3];
  std::optional<NormStatistics> norm;

  void* scratch(const Shape& tensor) {
    return convolver.scratch(tensor.elements() * size_of(problem.types.weights));
  }

  Block block_for(void* output) const {
    Block block(problem, buffers);
    if (shortcut) {
      add_shortcut(block, shortcut->layer.channels, shortcut->layer.axes);
      block.steps.front().buffers = shortcut->buffers;
    }
    add_max_pool(block, pool);
    if (norm) add_norm(block, *norm);
    block.address("", Operand::kY) = output;
    return block;
  }
};

// Z is the larger operand, so the steps from Z on run over its shape, as a second kernel.
void run_in_two(Job& job, Pointwise tail, const Stored& y) {
  void* product = job.scratch(job.shape);
  job.convolver.run(job.block_for(product));
  tail.input = product;
  tail.epilogue.first = {};
  tail.bias = tail.slope = tail.frequency = {};
  const bool in_place = y.is_plain && !y.range.gap;
  tail.output = in_place ? y.range.data : job.scratch(tail.output_shape);
  job.call.launch_step(tail, double(tail.output_shape.elements()));
  if (!in_place) store_result(job.call, tail.output, tail.output_shape, tail.type, y);
}

class FusedConv final : public Convolution {
 public:
  FusedConv(const Node& node, Form form)
      : Convolution(node),
        form_(form),
        geometry_(node, form == Form::kTranspose),
        epilogue_(read_epilogue(node)),
        math_(node),
        constants_(node,
                   {"W", "B", "scale", "shift", "slope", "slope2", "input_scale", "input_shift",
                    "shortcut_W", "frequency", "frequency2", "input_slope", "input_frequency"}),
        input_start_(read_channel(node, "input_start")),
        residual_start_(read_channel(node, "residual_start")),
        output_(node),
        norm_(node, NormOutput::kConvolution),
        shortcut_(node),
        pool_window_(node, "pool_"),
        pool_kernel_(node.integers("pool_kernel_shape", 1, kMaxWindowValue)),
        pool_ceil_mode_(node.flag("pool_ceil_mode")) {
    channels_first_ = node.choice("input_layout", {"channels_last", "channels_first"}) == 1;
    input_activation_ = read_activation(node, "input_activation");
    require(input_activation_.kind != ActivationKind::kPRelu, "input_activation cannot be PRelu");
    require(!channels_first_ || !input_start_, "attribute input_start needs a channels-last X");
    require(pool_kernel_.empty() || !output_.is_range(),
            "attributes pool_kernel_shape and output_start are both set");
    require(pool_kernel_.empty() || !(output_.rearranges() || norm_.is_set()),
            "a node with a pool takes no kept_filters, shuffle, output_layout or norm");
    require(!norm_.is_set() || !output_.is_channels_first(), "a norm needs a channels-last output");
    require(form != Form::kGemm || !epilogue_.has_snake(), "neither activation can be Snake");
  }

  void enqueue(Call& call, Convolver& convolver) const override {
    Job job{call, convolver};
    ConvProblem& problem = job.problem;
    bind_operands(job);
    const Tensor z = call.has_input("shortcut") || call.has_input("shortcut_W")
                         ? bind_shortcut(job)
                         : bind_residual(job);
    Pointwise tail = bind_epilogue(call, epilogue_, job.shape, problem.types.weights, z);
    const Shape shape = pool_kernel_.empty() ? tail.output_shape : fit_pool(job, z);
    const DataType type = problem.types.weights;
    const Stored y = output_.open(call, shape, type);
    const bool may_pool = y.type == DataType::kUInt8 || pool_kernel_.empty();
    require(y.type == type || (may_pool && !norm_.is_set()),
            "a pool or a norm needs an output of the weights' type");
    std::optional<NormStatistics> norm = norm_.open(call, y.shape, type);
    if (!y.range.data) return;

    ConvBuffers& buffers = job.buffers;
    problem.epilogue.first = tail.epilogue.first;
    buffers[Operand::kB] = tail.bias.values;
    buffers[Operand::kSlope] = tail.slope.values;
    buffers[Operand::kFrequency] = tail.frequency.values;
    if (tail.output_shape == job.shape) {
      problem.epilogue = tail.epilogue;
      problem.residual_broadcast = broadcast_axes(tail.residual_shape, job.shape);
      y.apply_to(problem);
      buffers[Operand::kZ] = tail.residual;
      buffers[Operand::kSlope2] = tail.slope2.values;
      buffers[Operand::kFrequency2] = tail.frequency2.values;
      buffers[Operand::kScale] = tail.scale.values;
      buffers[Operand::kShift] = tail.shift.values;
      if (y.is_plain) std::swap(job.norm, norm);
      convolver.waiting.push_back({job.block_for(y.range.data)});
    } else {
      run_in_two(job, tail, y);
    }
    if (!norm) return;
    convolver.flush();
    norm->input = y.range.data, norm->input_gap = y.range.gap;
    launch_statistics(call, *norm);
  }

 private:
  void bind_operands(Job& job) const {
    Tensor x = job.call.input("X");
    const Tensor w = job.call.input("W");
    ConvProblem& problem = job.problem;
    const DataType type = w.type();
    problem.types = {x.type(), type, type};
    if (form_ == Form::kGemm || !problem.types.is_valid()) x.require_type(type);
    problem.allow_tf32 = math_.allows_tf32(job.call, type);
    problem.constant_weights = constants_.hold(job.call);
    problem.channels_first_input = channels_first_;
    if (form_ == Form::kGemm) {
      job.call.require_no_refused_input();
      job.shape = fit_gemm(x, w, problem);
    } else {
      x.require_rank(3, kMaxRank);
      w.require_rank(x.shape.rank(), x.shape.rank());
      problem.input_gap = narrow(x, input_start_,
                                 std::min(w.shape.channels(), kMaxAxisLength) * geometry_.groups());
      job.shape = geometry_.fit(x.shape, w, problem);
      bind_prologue(job);
    }
    job.buffers[Operand::kX] = x.data, job.buffers[Operand::kW] = w.data;
  }

  void bind_prologue(Job& job) const {
    ConvProblem& problem = job.problem;
    const float* scale = channel_input(job.call, "input_scale", problem.channels);
    const float* shift = channel_input(job.call, "input_shift", problem.channels);
    const Shape input = job.shape.with_channels(problem.channels);
    const Tensor gate = gate_input(job.call, input, problem.types.weights);
    const bool affine = scale || shift, has_norm = job.call.has_input("input_norm");
    require(!affine || !has_norm, "input_norm takes the place of input_scale and input_shift");
    const float* slope = channel_input(job.call, "input_slope", problem.channels);
    const float* frequency = channel_input(job.call, "input_frequency", problem.channels);
    require_vectors(input_activation_, slope, frequency, "input_", "");
    problem.prologue = {affine, gate.present, input_activation_, has_norm};
    job.buffers[Operand::kInputNorm] = norm_input(job.call, input);
    job.buffers[Operand::kInputSlope] = slope, job.buffers[Operand::kInputFrequency] = frequency;
    job.buffers[Operand::kInputScale] = scale, job.buffers[Operand::kInputShift] = shift;
    job.buffers[Operand::kInputGate] = gate.data;
  }

  // Z, cut to its range. One that turns out to broadcast is made dense first.
  Tensor bind_residual(Job& job) const {
    Tensor z = job.call.optional_input("Z");
    require(z.present || !residual_start_, "attribute residual_start needs the input Z");
    const int64_t gap = narrow(z, residual_start_, job.problem.filters);
    if (gap == 0 || z.shape == job.shape) {
      job.problem.residual_gap = gap;
      return z;
    }
    z.require_type(job.problem.types.weights);
    void* dense = job.scratch(z.shape);
    copy_range(job.call, z.shape, z.type(), {z.data, gap}, {dense});
    z.data = dense;
    return z;
  }

  // Nothing if the shortcut becomes part of the problem. One that turns out to broadcast is
  // computed here, and returned as Z.
  Tensor bind_shortcut(Job& job) const {
    Call& call = job.call;
    const ConvProblem& problem = job.problem;
    const Shape& shape = job.shape;
    require(!call.has_input("Z") && !residual_start_ && epilogue_.residual == Residual::kAdd,
            "a shortcut takes the place of Z, and can only be added");
    auto [side, z] = shortcut_.bind(call, problem, shape.rank());
    if (z.shape == shape) {
      job.shortcut = side;
      return {};
    }

    const void* result = side.buffers[Operand::kY] = job.scratch(z.shape);
    if (result) job.convolver.run(Block(side.layer, side.buffers));
    z.data = result;
    return z;
  }

  Shape fit_pool(Job& job, const Tensor& z) const {
    require(!z && !job.shortcut, "a node with a pool takes no Z and no shortcut");
    const int rank = job.shape.rank() - 2;
    Shape shape = job.shape;
    for (int i = 0; i < rank; ++i) {
      const int64_t kernel = axis_value(pool_kernel_, "pool_kernel_shape", i, rank, 1);
      const Axis axis = pool_window_.slide_pool(i, rank, shape[i + 1], kernel, pool_ceil_mode_);
      require(axis.output >= 0, "the product has shape ", job.shape,
              ", which is too small for the pool on spatial axis ", i);
      job.pool[3 - rank + i] = axis, shape[i + 1] = axis.output;
    }
    return shape;
  }

  Form form_;
  ConvGeometry geometry_;
  Epilogue epilogue_;
  Math math_;
  ConstantInputs constants_;
  bool channels_first_ = false;
  Activation input_activation_;
  std::optional<int64_t> input_start_, residual_start_;
  ConvOutput output_;
  NormOutput norm_;
  Shortcut shortcut_;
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
  for (const char* name : {"input_start", "residual_start", "output_start", "pool_kernel_shape"})
    require(!node.is_set(name), "it has a channel range or a pool, but this op takes neither");
  return std::make_unique<FusedConv>(node, Form::kGemm);
}

}  // namespace onnxfuse::ort

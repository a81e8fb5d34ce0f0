#include "ort/convolution.hpp"

#include "core/error.hpp"
#include "cpu/conv.hpp"

namespace onnxfuse::ort {
namespace {

bool all_aligned(const ConvProblem& problem, const ConvBuffers& b) {
  const EpilogueBuffers& e = b.epilogue;
  uintptr_t bits =
      (problem.input_gap | problem.residual_gap | problem.output_gap) * size_of(problem.type);
  for (const void* address : std::initializer_list<const void*>{
           b.input,        b.weights,        b.input_scale,    b.input_shift,    b.input_gate,
           b.output,       e.bias,           e.residual,       e.scale,          e.shift,
           e.slope,        e.slope2,         b.expand.weights, b.expand.bias,    b.squeeze.weights,
           b.squeeze.bias, b.excite.weights, b.excite.bias,    b.shortcut_input, b.shortcut_weights,
           b.gate_output})
    bits |= reinterpret_cast<uintptr_t>(address);
  return bits % 16 == 0;
}

}  // namespace

ConvGeometry::ConvGeometry(const Node& node, bool transposed)
    : window_(node), transposed_(transposed), groups_(node.integer("group").value_or(1)) {
  require(groups_ >= 1, "attribute group is ", groups_, ", but must be at least 1");
  require(groups_ <= kMaxAxisLength, "attribute group is ", groups_, ", but the limit is ",
          kMaxAxisLength);
  if (!transposed) return;
  require(!window_.pads_automatically(), "attribute auto_pad is set, but this op has none");
  output_padding_ = node.integers("output_padding", 0, kMaxWindowValue);
}

Shape ConvGeometry::fit(const Shape& x, const Tensor& w, ConvProblem& problem) const {
  w.require_rank(x.rank(), x.rank());
  const bool channels_first = problem.channels_first_input;
  problem.transposed = transposed_;
  problem.batch = x[0];
  problem.channels = channels_first ? x[1] : x.channels();
  problem.filters = w.shape[0];
  problem.groups = groups_;
  require(problem.channels >= 1 && problem.channels % groups_ == 0 &&
              problem.filters % groups_ == 0 && w.shape.channels() == problem.group_channels(),
          "X has shape ", x, ", W ", w.shape, " and group is ", groups_,
          ", but W must be [K, kernel..., C / group], with C and K multiples of group");
  const int rank = x.rank() - 2;
  Shape shape = x.with_channels(problem.filters);
  for (int i = 0; i < rank; ++i) {
    const int64_t input = x[i + 1 + channels_first], kernel = w.shape[i + 1];
    const Axis axis =
        transposed_ ? window_.spread(i, rank, input, kernel,
                                     axis_value(output_padding_, "output_padding", i, rank, 0))
                    : window_.slide(i, rank, input, kernel);
    require(axis.output >= 1, "X has shape ", x, " and W ", w.shape,
            ", which leaves no output on spatial axis ", i);
    problem.axes[3 - rank + i] = axis;
    shape[i + 1] = axis.output;
  }
  if (problem.channels == 1) problem.channels_first_input = false;  // the layouts are the same
  return shape;
}

void* Convolver::scratch(size_t bytes) {
  return bytes ? scratch_.emplace_back(call_.scratch(bytes)).get() : nullptr;
}

void Convolver::run(const ConvProblem& given, const ConvBuffers& operands) {
  ConvProblem problem = given;
  ConvBuffers buffers = operands;
  problem.aligned = all_aligned(problem, buffers);
  const auto work = [&] { return Work{problem.flops(), to_text(problem), problem.bytes()}; };
  if (!call_.device()) {
    if (problem.stages()) return run_apart(problem, buffers, *this);
    return call_.launch([&] { return run_on_cpu(problem, buffers); }, work);
  }
  const ConvPlan plan = planner_.plan(problem, *call_.device());
  if (plan.runs_apart()) return run_apart(problem, buffers, *this);
  buffers.workspace = scratch(plan.workspace_bytes());
  call_.launch(
      [&]() -> std::string_view {
        plan.run(buffers, call_.stream());
        return plan.kernel_name();
      },
      work);
}

void Convolver::run(const Pool& pool) { call_.launch_step(pool, 0, pool.bytes()); }
void Convolver::run(const GlobalPool& pool) { call_.launch_step(pool, 0, pool.bytes()); }

}  // namespace onnxfuse::ort

#include "ort/convolution.hpp"

#include <utility>

#include "core/error.hpp"
#include "cpu/conv.hpp"
#include "ops/block_text.hpp"
#include "ort/norm.hpp"

namespace onnxfuse::ort {

ConvGeometry::ConvGeometry(const Node& node, bool transposed)
    : window_(node), transposed_(transposed), groups_(node.integer("group").value_or(1)) {
  require(groups_ >= 1, "attribute group is ", groups_, ", but must be at least 1");
  require(groups_ <= kMaxAxisLength, "attribute group is ", groups_, ", but the limit is ",
          kMaxAxisLength);
  output_padding_ = node.integers("output_padding", 0, kMaxWindowValue);
  pad_mode_ = PadMode(node.choice("pad_mode", {"zeros", "reflect", "edge"}));
  require(pad_mode_ == PadMode::kZeros || !window_.pads_automatically(),
          "attributes pad_mode and auto_pad are both set");
  require(pad_mode_ != PadMode::kReflect || !transposed,
          "attribute pad_mode is reflect, but this op takes only zeros and edge");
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
    const Window::Placed axis =
        transposed_ ? window_.spread(i, rank, input, kernel,
                                     axis_value(output_padding_, "output_padding", i, rank, 0))
                    : window_.slide(i, rank, input, kernel);
    require(axis.output >= 1, "X has shape ", x, " and W ", w.shape,
            ", which leaves no output on spatial axis ", i);
    const int64_t pad = std::max(axis.pad, axis.trailing_pad);
    require(pad_mode_ != PadMode::kReflect || pad < input, "X has shape ", x,
            ", which is too small to reflect by ", pad, " on spatial axis ", i);
    require(pad_mode_ == PadMode::kZeros || input >= 1, "X has shape ", x,
            ", which has no edge to extend on spatial axis ", i);
    problem.axes[3 - rank + i] = axis;
    shape[i + 1] = axis.output;
  }
  problem.pad_mode = pad_mode_;
  if (!problem.pads_with_input()) problem.pad_mode = PadMode::kZeros;
  if (problem.channels == 1) problem.channels_first_input = false;  // the layouts are the same
  return shape;
}

Shortcut::Shortcut(const Node& node)
    : strides_(node.integers("shortcut_strides", 1, kMaxWindowValue)) {}

std::pair<Step, Tensor> Shortcut::bind(Call& call, const ConvProblem& main, int rank) const {
  const Tensor x = call.input("shortcut"), w = call.input("shortcut_W");
  x.require_rank(rank, rank);
  Step side{.layer = shortcut_like(main, x.shape.channels())};
  x.require_type(side.layer.types.input), w.require_type(main.types.weights);
  side.layer.batch = x.shape[0];
  Tensor z{"the shortcut's result", true, x.element_type, x.shape.with_channels(main.filters)};
  Shape filter = x.shape;
  filter[0] = main.filters;
  for (int i = 0; i < rank - 2; ++i) {
    const int64_t size = x.shape[i + 1],
                  stride = axis_value(strides_, "shortcut_strides", i, rank - 2, 1);
    require(size >= 1 && size <= kMaxAxisLength && side.layer.channels >= 1, "shortcut has shape ",
            x.shape, ", but its sizes must be from 1 to ", kMaxAxisLength);
    z.shape[i + 1] = (size - 1) / stride + 1, filter[i + 1] = 1;
    side.layer.axes[5 - rank + i] = {size, z.shape[i + 1], 1, stride};
  }
  require(w.shape == filter, "shortcut_W has shape ", w.shape, ", but must be ", filter);
  side.buffers[Operand::kX] = x.data, side.buffers[Operand::kW] = w.data;
  return {side, z};
}

void* Convolver::scratch(size_t bytes) {
  return bytes ? scratch_.emplace_back(call_.scratch(bytes)).get() : nullptr;
}

void Convolver::run(Block block) {
  flush();
  for (Step& step : block.steps)
    step.layer.aligned = all_aligned(step.layer, step.buffers) &&
                         step.offset * size_of(step.layer.types.input) % 16 == 0;
  const Step& main = block.main();
  if (main.wiring.kind == StepKind::kNorm) return launch_statistics(call_, statistics_of(main));
  if (main.wiring.kind != StepKind::kConv)
    return with_pool(main, [&](const auto& pool) { call_.launch_step(pool, 0, pool.bytes()); });
  const auto work = [&] { return Work{block.flops(), to_text(block), block.bytes()}; };
  if (!call_.device()) {
    if (block.size() > 1) return run_apart(std::move(block));
    return call_.launch([&] { return run_on_cpu(main.layer, main.buffers); }, work);
  }
  const ConvPlan plan = planner_.plan(block, *call_.device());
  if (plan.runs_apart()) return run_apart(std::move(block));
  const Queue queue{*call_.device(), call_.stream(), scratch(plan.workspace_bytes())};
  call_.launch(
      [&]() -> std::string_view {
        plan.run(block, queue);
        return plan.kernel_name();
      },
      work);
}

void Convolver::flush() {
  std::vector<Link> links = std::exchange(waiting, {});
  if (!links.empty())
    run(links.size() == 1 ? std::move(links[0].block) : chain_of(std::move(links)));
}

void Convolver::run_apart(Block block) {
  const bool traced = tracing();
  if (traced) call_.enclosing_blocks.push_back(to_text(block));
  for (Block& part : take_apart(std::move(block), [&](size_t bytes) { return scratch(bytes); }))
    run(std::move(part));
  if (traced) call_.enclosing_blocks.pop_back();
}

void Convolution::compute(Call& call) const {
  Convolver convolver(call, planner_);
  enqueue(call, convolver);
  convolver.flush();
}

}  // namespace onnxfuse::ort

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "ops/block_text.hpp"
#include "ops/pointwise.hpp"
#include "plan/cost.hpp"
#include "plan/planner.hpp"

namespace onnxfuse {
namespace {

// Moves the step's epilogue, from its first Snake on, into a step that works in place.
Pointwise split_at_snake(Step& step) {
  using enum Operand;
  ConvProblem& p = step.layer;
  const auto take = [&](Operand operand) { return std::exchange(step.buffers[operand], nullptr); };
  const auto vector = [&](Operand operand) {
    return ChannelValues{static_cast<const float*>(take(operand))};
  };
  const Shape shape(
      FullShape{p.batch, p.axes[0].output, p.axes[1].output, p.axes[2].output, p.filters});
  Pointwise rest{.type = p.types.weights,
                 .input_shape = shape,
                 .residual_shape = shape,
                 .output_shape = shape};
  rest.input = rest.output = step.buffers.output();
  rest.input_gap = rest.output_gap = p.output_gap;
  rest.scale = vector(kScale), rest.shift = vector(kShift);
  if (!p.epilogue.first.is_snake()) {
    rest.epilogue.first = std::exchange(p.epilogue.second, {});
    rest.epilogue.affine = std::exchange(p.epilogue.affine, false);
    rest.slope = vector(kSlope2), rest.frequency = vector(kFrequency2);
    return rest;
  }
  rest.epilogue = std::exchange(p.epilogue, {});
  rest.slope = vector(kSlope), rest.frequency = vector(kFrequency);
  rest.slope2 = vector(kSlope2), rest.frequency2 = vector(kFrequency2);
  rest.residual = take(kZ), rest.residual_gap = std::exchange(p.residual_gap, 0);
  for (int axis = 0; axis < kMaxRank; ++axis)
    if (p.residual_broadcast >> axis & 1) rest.residual_shape[axis] = 1;
  p.residual_broadcast = 0;
  return rest;
}

// What the passes leave of a block for the kernel, and the steps of those that come after it.
struct Division {
  // The kernel reads `input` if that is prepared, and writes `result` if that is stored after it.
  Division(Block whole, Passes passes, const void* input = nullptr, void* result = nullptr)
      : block(std::move(whole)) {
    using enum Operand;
    Step& main = block.steps[block.main_index()];
    ConvProblem& layer = main.layer;
    if (passes.input) {
      layer = with_prepared_input(layer);
      main.buffers[kX] = input;
      for (const Operand operand :
           {kInputScale, kInputShift, kInputGate, kInputNorm, kInputSlope, kInputFrequency})
        main.buffers[operand] = nullptr;
    }
    if (passes.store) {
      store = {layer, result, main.buffers.output()};
      layer.store = {}, layer.output_gap = 0, layer.types.output = layer.types.weights;
      main.buffers[kY] = result;
    }
    if (passes.snake) snake = split_at_snake(main);
  }

  Block block;
  std::optional<Pointwise> snake;
  std::optional<ResultStore> store;
};

// The sets of passes that a kernel may run with, in the order of preference.
std::vector<Passes> options_for(const Block& block) {
  const ConvProblem& p = block.layer();
  const bool alone = block.size() == 1, is_last = block.main_index() == block.size() - 1;
  // In a longer list, an input that some kernel of a single step reads as it lies is left to it.
  const bool needs_pass =
      p.prologue.norm || p.prologue.activation.is_snake() || p.pads_with_input();
  const bool pools = block.steps.back().wiring.kind == StepKind::kMaxPool;
  const bool may_prepare =
      alone || (!block.main().wiring.input &&
                (needs_pass || block.makes_norm() || (pools && p.prologue.affine)));
  const Passes most{may_prepare && with_prepared_input(p) != p, alone && p.epilogue.has_snake(),
                    is_last && !p.stores_plainly()};
  std::vector<Passes> options;
  for (int input = 0; input <= most.input; ++input) {
    options.push_back({bool(input)});
    if (most.store) options.push_back({bool(input), false, true});
    if (most.snake) options.push_back({bool(input), true, most.store});
  }
  return options;
}

// A block with what each of its steps uses. This is the one place that compares features.
class Request {
 public:
  explicit Request(Block given) : block(std::move(given)) {
    for (const auto& [name, wiring, layer, buffers, offset] : block.steps)
      pattern_.push_back(
          {wiring.kind == StepKind::kNorm ? Features{} : features_of(layer), wiring});
  }

  bool is_declared_by(const ConvKernel& kernel) const {
    const auto fits = [](const StepPattern& used, const StepPattern& declared) {
      return used.wiring == declared.wiring && declared.features.has(used.features);
    };
    return std::ranges::any_of(kernel.declaration().patterns, [&](const Pattern& pattern) {
      return std::ranges::equal(pattern_, pattern, fits);
    });
  }

  const Block block;

 private:
  Pattern pattern_;
};

// Prices the candidates for one block.
class Estimator {
 public:
  Estimator(const Block& block, const Pricing& pricing) : block_(block), pricing_(pricing) {
    for (const Passes passes : options_for(block)) {
      Division division(block, passes);
      double time = passes.input ? cost::preparation(block.layer(), pricing) : 0;
      if (passes.snake) time += cost::update(block.layer(), pricing);
      if (passes.store) time += cost::store(*division.store, pricing);
      options_.push_back({Request(std::move(division.block)), time});
    }
  }

  std::optional<double> operator()(const ConvKernel* kernel) const {
    if (!kernel) return apart();
    if (!abilities_of(pricing_.family).has(kernel->declaration().needs)) return {};
    for (const auto& [request, passes_time] : options_)
      if (request.is_declared_by(*kernel))
        if (const auto time = kernel->predict(request.block, pricing_)) return passes_time + *time;
    return {};
  }

 private:
  struct Option {
    Request request;
    double passes_time;
  };

  std::optional<double> apart() const {
    if (block_.size() == 1) return {};
    double total = 0;
    for (const Block& part : take_apart(block_, [](size_t) { return nullptr; })) {
      const Step& step = part.main();
      if (step.wiring.kind == StepKind::kConv)
        total += rank_candidates(part, pricing_).front().microseconds;
      else if (step.wiring.kind == StepKind::kNorm)
        total += cost::statistics(statistics_of(step), pricing_);
      else
        total += cost::pool(step, pricing_);
    }
    return total;
  }

  const Block& block_;
  const Pricing& pricing_;
  std::vector<Option> options_;
};

const ConvKernel* choose(const Block& block, const Device& device,
                         const std::vector<std::string>& records) {
  const std::vector<Candidate> ranked = rank_candidates(block, device);
  if (!records.empty()) {
    const std::string stamp = "1|" + device.name + "|" ONNXFUSE_VERSION "|" + to_text(block) + "|";
    for (const std::string_view record : records)
      if (record.starts_with(stamp))
        for (const Candidate& candidate : ranked)
          if (record.substr(stamp.size()) == candidate.name()) return candidate.kernel;
  }
  return ranked.front().kernel;
}

}  // namespace

const Device& device_of(const Pricing& pricing) { return pricing.device; }

const std::string& Candidate::name() const {
  static const std::string apart = "apart";
  return kernel ? kernel->name() : apart;
}

std::optional<double> estimate(const ConvKernel* kernel, const Block& block,
                               const Pricing& pricing) {
  return Estimator(block, pricing)(kernel);
}

std::vector<Candidate> rank_candidates(const Block& block, const Pricing& pricing) {
  const Estimator estimator(block, pricing);
  std::vector<Candidate> ranked;
  const auto consider = [&](const ConvKernel* kernel) {
    if (const auto time = estimator(kernel)) ranked.push_back({kernel, *time});
  };
  for (const auto& kernel : conv_kernels()) consider(kernel.get());
  consider(nullptr);
  if (ranked.empty()) throw InvalidArgument("no kernel runs the problem " + to_text(block));
  std::ranges::stable_sort(ranked, {}, &Candidate::microseconds);
  return ranked;
}

std::vector<Candidate> rank_candidates(const Block& block, const Device& device) {
  require_type_on(device, block.layer().types.weights);
  const Family family = family_of(device);
  const bool quantized = block.layer().types.is_quantized();
  return rank_candidates(block, Pricing{device, family, cost::fitted_values(family, quantized)});
}

ConvPlan::ConvPlan(const Block& block, const Device& device, const ConvKernel* kernel)
    : kernel_(kernel) {
  if (!kernel) return;
  for (const Passes passes : options_for(block)) {
    const Request request(Division(block, passes).block);
    if (!request.is_declared_by(*kernel)) continue;
    const auto own = kernel->workspace_bytes(request.block, device);
    if (!own) continue;
    const auto bytes = [&](Operand operand) {
      return round_up<size_t>(extent_of(request.block.layer(), operand).bytes(), 256);
    };
    passes_ = passes, kernel_bytes_ = *own;
    if (passes.input) prepared_bytes_ = bytes(Operand::kX);
    if (passes.store) result_bytes_ = bytes(Operand::kY);
    return;
  }
  throw InvalidArgument(kernel->name() + " cannot run the problem " + to_text(block));
}

void ConvPlan::run(const Block& block, const Queue& queue) const {
  if (!prepares_input() && !finishes_output()) return kernel_->run(block, queue);
  char* const result = static_cast<char*>(queue.workspace) + prepared_bytes_;
  const Division division(block, passes_, queue.workspace, result);
  if (prepares_input()) prepare_input(block.main(), queue);
  kernel_->run(division.block, {queue.device, queue.stream, result + result_bytes_});
  if (division.snake) run_on_gpu(*division.snake, queue.device, queue.stream);
  if (division.store) run_on_gpu(*division.store, queue.device, queue.stream);
}

ConvPlanner::ConvPlanner(std::vector<std::string> tuning_records)
    : tuning_records_(std::move(tuning_records)) {}

ConvPlan ConvPlanner::plan(const Block& block, const Device& device) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(
      plans_, [&](const Entry& entry) { return entry.device == &device && entry.block == block; });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
  } else {
    plans_.push_front(
        {block, &device, ConvPlan(block, device, choose(block, device, tuning_records_))});
    if (plans_.size() > kMaxPlans) plans_.pop_back();
  }
  return plans_.front().plan;
}

ConvPlan plan_of_part(const Block& part, const Device& device) {
  static ConvPlanner planner({});
  return planner.plan(part, device);
}

}  // namespace onnxfuse

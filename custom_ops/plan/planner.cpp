#include <algorithm>

#include "core/error.hpp"
#include "ops/block_text.hpp"
#include "plan/cost.hpp"
#include "plan/planner.hpp"

namespace onnxfuse {
namespace {

// What remains of a single step once prepare_input() has written `input`.
Block prepared(Block block, const void* input = nullptr) {
  auto& [name, wiring, layer, buffers] = block.steps.front();
  layer.types.input = layer.types.weights;
  layer.channels_first_input = false;
  layer.prologue = {};
  layer.input_gap = 0;
  buffers[Operand::kX] = input;
  buffers[Operand::kInputScale] = buffers[Operand::kInputShift] = buffers[Operand::kInputGate] =
      nullptr;
  return block;
}

// A block with what each of its steps uses. This is the one place that compares features.
class Request {
 public:
  explicit Request(Block given) : block(std::move(given)) {
    for (const Step& step : block.steps) pattern_.push_back({features_of(step.layer), step.wiring});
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
  Estimator(const Block& block, const Pricing& pricing) : pricing_(pricing), given_(block) {
    if (block.size() == 1 && prepared(block) != block) plain_.emplace(prepared(block));
  }

  std::optional<double> operator()(const ConvKernel* kernel) const {
    if (!kernel) return apart();
    if (!abilities_of(pricing_.family).has(kernel->declaration().needs)) return {};
    if (const auto time = ask(*kernel, given_)) return time;
    const auto rest = plain_ ? ask(*kernel, *plain_) : std::nullopt;
    if (!rest) return {};
    return cost::preparation(given_.block.layer(), pricing_) + *rest;
  }

 private:
  std::optional<double> ask(const ConvKernel& kernel, const Request& request) const {
    if (!request.is_declared_by(kernel)) return {};
    return kernel.predict(request.block, pricing_);
  }

  std::optional<double> apart() const {
    if (given_.block.size() == 1) return {};
    double total = 0;
    for (const Block& part : take_apart(given_.block, [](size_t) { return nullptr; }))
      total += part.main().wiring.kind == StepKind::kConv
                   ? rank_candidates(part, pricing_).front().microseconds
                   : cost::pool(part.main(), pricing_);
    return total;
  }

  const Pricing& pricing_;
  const Request given_;
  std::optional<Request> plain_;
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
  return rank_candidates(block, Pricing{device, family_of(device)});
}

ConvPlan::ConvPlan(const Block& block, const Device& device, const ConvKernel* kernel)
    : kernel_(kernel) {
  if (!kernel) return;
  auto own = Request(block).is_declared_by(*kernel) ? kernel->workspace_bytes(block, device)
                                                    : std::nullopt;
  if (!own) {
    const Block plain = prepared(block);
    prepared_bytes_ = round_up<size_t>(extent_of(plain.layer(), Operand::kX).bytes(), 256);
    own = kernel->workspace_bytes(plain, device);
  }
  kernel_bytes_ = own.value();
}

void ConvPlan::run(const Block& block, const Queue& queue) const {
  if (!prepares_input()) return kernel_->run(block, queue);
  prepare_input(block.main(), queue);
  kernel_->run(prepared(block, queue.workspace),
               {queue.device, queue.stream, static_cast<char*>(queue.workspace) + prepared_bytes_});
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

}  // namespace onnxfuse

#include "plan/planner.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/error.hpp"
#include "plan/blocks.hpp"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

// The problem that remains once prepare_input() has run.
ConvProblem prepared(ConvProblem problem) {
  problem.input_type = problem.type;
  problem.channels_first_input = false;
  problem.prologue = {};
  problem.input_gap = 0;
  return problem;
}

bool uses_hopper_kernels(const Device& device) {
  const char* setting = std::getenv("ONNXFUSE_FAMILY");
  const std::string_view family = setting ? setting : "";
  require(family.empty() || family == "sm80", "ONNXFUSE_FAMILY is '", family,
          "'; set it to sm80 or leave it unset");
  return family.empty() && device.capability == 90;
}

double predict_best(const ConvProblem& problem, const Device& device);

double predict_apart(const ConvProblem& problem, const Device& device) {
  struct Estimate final : PartRunner {
    explicit Estimate(const Device& device) : device(device) {}
    void* scratch(size_t) override { return nullptr; }
    void run(const ConvProblem& part, const ConvBuffers&) override {
      microseconds += predict_best(part, device);
    }
    void run(const Pool& pool) override { microseconds += cost::simple_pass(pool.bytes(), device); }
    void run(const GlobalPool& pool) override {
      microseconds += cost::simple_pass(pool.bytes(), device);
    }
    const Device& device;
    double microseconds = 0;
  } estimate(device);
  run_apart(problem, {}, estimate);
  return estimate.microseconds;
}

double predict_best(const ConvProblem& problem, const Device& device) {
  const std::vector<RankedKernel> ranked = rank_kernels(problem, device);
  return std::min(ranked.empty() ? INFINITY : ranked.front().microseconds,
                  problem.stages() ? predict_apart(problem, device) : INFINITY);
}

const ConvKernel* choose(const ConvProblem& problem, const Device& device,
                         const std::vector<std::string>& records) {
  const std::vector<RankedKernel> ranked = rank_kernels(problem, device);
  if (!records.empty()) {
    const std::string stamp =
        "1|" + device.name + "|" ONNXFUSE_VERSION "|" + to_text(problem) + "|";
    for (const std::string_view record : records)
      if (record.starts_with(stamp))
        for (const RankedKernel& candidate : ranked)
          if (record.substr(stamp.size()) == candidate.kernel->name()) return candidate.kernel;
  }
  if (problem.stages() &&
      (ranked.empty() || predict_apart(problem, device) < ranked.front().microseconds))
    return nullptr;
  return ranked.front().kernel;
}

}  // namespace

std::vector<RankedKernel> rank_kernels(const ConvProblem& problem, const Device& device) {
  const bool hopper = uses_hopper_kernels(device);
  const int stages = problem.stages();
  const ConvProblem plain = prepared(problem);
  const double preparation = cost::preparation(problem, device);
  std::vector<RankedKernel> ranked;
  for (const auto& kernel : conv_kernels()) {
    if ((stages & ~kernel->stages()) || (!hopper && kernel->name().starts_with("sm90"))) continue;
    if (const auto time = kernel->predict(problem, device)) {
      ranked.push_back({kernel.get(), *time});
    } else if (!stages && !problem.has_plain_input()) {
      if (const auto rest = kernel->predict(plain, device))
        ranked.push_back({kernel.get(), preparation + *rest});
    }
  }
  std::ranges::stable_sort(ranked, {}, &RankedKernel::microseconds);
  return ranked;
}

ConvPlan::ConvPlan(const ConvProblem& problem, const Device& device, const ConvKernel* kernel)
    : problem_(problem),
      device_(&device),
      kernel_(kernel),
      prepares_input_(kernel && !kernel->predict(problem, device)) {
  if (prepares_input_)
    workspace_bytes_ = problem.input_pixels() * problem.channels * size_of(problem.type);
  else if (kernel)
    workspace_bytes_ = kernel->workspace_bytes(problem, device);
}

const std::string& ConvPlan::kernel_name() const { return kernel_->name(); }

void ConvPlan::run(const ConvBuffers& buffers, cudaStream_t stream) const {
  if (!prepares_input_) return kernel_->run(problem_, buffers, *device_, stream);
  prepare_input(problem_, buffers, *device_, stream);
  const ConvBuffers plain{.input = buffers.workspace,
                          .weights = buffers.weights,
                          .epilogue = buffers.epilogue,
                          .output = buffers.output};
  kernel_->run(prepared(problem_), plain, *device_, stream);
}

ConvPlanner::ConvPlanner(std::vector<std::string> tuning_records)
    : tuning_records_(std::move(tuning_records)) {}

ConvPlan ConvPlanner::plan(const ConvProblem& problem, const Device& device) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(
      plans_, [&](const ConvPlan& plan) { return plan.serves(problem, device); });
  if (found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
  } else {
    plans_.emplace_front(problem, device, choose(problem, device, tuning_records_));
    if (plans_.size() > kMaxPlans) plans_.pop_back();
  }
  return plans_.front();
}

}  // namespace onnxfuse

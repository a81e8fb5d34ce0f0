#include "conv/planner.hpp"

#include <algorithm>
#include <cstdlib>

#include "conv/cost.hpp"
#include "conv/kernel.hpp"
#include "core/error.hpp"

namespace onnxfuse {
namespace {

// The problem that remains once prepare_input() has run.
ConvProblem prepared(ConvProblem problem) {
  problem.input_type = problem.type;
  problem.channels_first_input = false;
  problem.prologue = {};
  return problem;
}

bool uses_hopper_kernels(const Device& device) {
  const char* setting = std::getenv("ONNXFUSE_FAMILY");
  const std::string_view family = setting ? setting : "";
  require(family.empty() || family == "sm80", "ONNXFUSE_FAMILY is '", family,
          "'; set it to sm80 or leave it unset");
  return family.empty() && device.capability == 90;
}

const ConvKernel& choose(const ConvProblem& problem, const Device& device,
                         const std::vector<std::string>& records) {
  const std::vector<RankedKernel> ranked = rank_kernels(problem, device);
  if (!records.empty()) {
    const std::string stamp =
        "1|" + device.name + "|" ONNXFUSE_VERSION "|" + to_text(problem) + "|";
    for (const std::string_view record : records)
      if (record.starts_with(stamp))
        for (const RankedKernel& candidate : ranked)
          if (record.substr(stamp.size()) == candidate.kernel->name()) return *candidate.kernel;
  }
  return *ranked.front().kernel;
}

}  // namespace

std::vector<RankedKernel> rank_kernels(const ConvProblem& problem, const Device& device) {
  const bool hopper = uses_hopper_kernels(device);
  const ConvProblem plain = prepared(problem);
  const double preparation = cost::preparation(problem, device);
  std::vector<RankedKernel> ranked;
  for (const auto& kernel : conv_kernels()) {
    if (!hopper && kernel->name().starts_with("sm90")) continue;
    if (const auto time = kernel->predict(problem, device)) {
      ranked.push_back({kernel.get(), *time});
    } else if (!problem.has_plain_input()) {
      if (const auto rest = kernel->predict(plain, device))
        ranked.push_back({kernel.get(), preparation + *rest});
    }
  }
  require(!ranked.empty(), "no GPU kernel runs the problem ", to_text(problem));
  std::ranges::stable_sort(ranked, {}, &RankedKernel::microseconds);
  return ranked;
}

ConvPlan::ConvPlan(const ConvProblem& problem, const Device& device, const ConvKernel& kernel)
    : problem_(problem),
      device_(&device),
      kernel_(&kernel),
      prepares_input_(!kernel.predict(problem, device)) {}

const std::string& ConvPlan::kernel_name() const { return kernel_->name(); }

size_t ConvPlan::workspace_bytes() const {
  return prepares_input_ ? problem_.input_pixels() * problem_.channels * size_of(problem_.type) : 0;
}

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

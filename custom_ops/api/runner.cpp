#include "api/runner.hpp"

namespace onnxfuse {

void Runner::run_planned(const Block& block, const ConvPlan& plan, bool separately) {
  if (plan.runs_apart() || (separately && block.size() > 1)) return run_apart(block, separately);
  plan.run(block, {device_, stream_, scratch(plan.workspace_bytes())});
}

void Runner::run_apart(const Block& block, bool separately) {
  for (const Block& part : take_apart(block, [&](size_t bytes) { return scratch(bytes); })) {
    if (part.main().wiring.kind == StepKind::kConv)
      run_planned(part, planner_.plan(part, device_), separately);
    else if (part.makes_norm())
      run_statistics(statistics_of(part.main()));
    else
      with_pool(part.main(), [&](const auto& pool) { run_on_gpu(pool, device_, stream_); });
  }
}

void Runner::run_statistics(NormStatistics norm) {
  norm.workspace = scratch(workspace_bytes(norm, device_));
  run_on_gpu(norm, device_, stream_);
}

void* Runner::scratch(size_t bytes) {
  if (used_ == scratch_.size()) scratch_.emplace_back();
  std::span<char>& slot = scratch_[used_++];
  if (slot.size() < bytes) slot = {static_cast<char*>(memory_.allocate(bytes)), bytes};
  return slot.data();
}

}  // namespace onnxfuse

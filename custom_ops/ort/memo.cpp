#include "ort/memo.hpp"

#include <algorithm>

#include "core/relocation.hpp"
#include "kernels/device/launch.hpp"

namespace onnxfuse::ort {
namespace {

// Collects what the call claims and launches, for as long as it lives.
struct Listener {
  Listener(Call& listened, std::vector<Claim>& claims, std::vector<ReadyLaunch>& launches)
      : call(listened) {
    call.claims = &claims, launch_log = &launches;
  }
  ~Listener() { call.claims = nullptr, launch_log = nullptr; }

  Call& call;
};

}  // namespace

Memo::Memo(const Node& node, bool on_gpu) : usable_(on_gpu) {
  const std::vector<Parameter>& parameters = node.spec().inputs;
  for (size_t i = 0; i < node.input_count(); ++i) {
    if (node.is_constant(i)) continue;
    varying_.push_back(int(i));
    // The adapter reads such an input's values, which may change under the same address.
    if (i < parameters.size() && parameters[i].on_host) on_host_.push_back(int(i));
  }
}

void Memo::compute(const Operator& adapter, Call& call) {
  const auto is_given = [&](int index) { return call.has_input(index); };
  if (!usable_ || tracing() || relocation || std::ranges::any_of(on_host_, is_given))
    return adapter.compute(call);
  thread_local std::vector<Tensor> inputs;
  inputs.clear();
  for (const int index : varying_)
    if (const Tensor input = call.peek(index)) inputs.push_back(input);
  const std::shared_ptr<const Runs> known = runs();
  for (const auto& run : *known)
    if (run->inputs == inputs && run->repeat(call)) return;

  Run run{inputs};
  const Listener listener(call, run.claims, run.launches);
  adapter.compute(call);
  run.went_backwards = last_launch_went_backwards;
  add(std::move(run));
}

bool Memo::Run::repeat(Call& call) const {
  std::vector<Scratch> held;
  for (const auto& [output, shape, bytes, data] : claims) {
    const void* given =
        output ? call.open_output(*output, shape) : held.emplace_back(call.scratch(bytes)).get();
    if (given != data) return false;
  }
  for (const ReadyLaunch& launch : launches) launch.run(call.stream());
  last_launch_went_backwards = went_backwards;
  return true;
}

std::shared_ptr<const Memo::Runs> Memo::runs() {
  const std::lock_guard lock(mutex_);
  return runs_;
}

void Memo::add(Run run) {
  auto next = std::make_shared<Runs>(1, std::make_shared<const Run>(std::move(run)));
  const std::lock_guard lock(mutex_);
  next->insert(next->end(), runs_->begin(), runs_->begin() + std::min(runs_->size(), kMaxRuns - 1));
  runs_ = std::move(next);
}

}  // namespace onnxfuse::ort

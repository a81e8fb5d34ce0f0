// Remembers a node's latest runs on the GPU. One whose tensors have the same shapes and addresses
// again only repeats its launches: it checks nothing, and builds no parameters or tensor maps.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/ready_launch.hpp"
#include "ort/operator.hpp"

namespace onnxfuse::ort {

// Safe to share between threads.
class Memo {
 public:
  Memo(const Node& node, bool on_gpu);

  void compute(const Operator& adapter, Call& call);

 private:
  struct Run {
    std::vector<Tensor> inputs;  // those at varying_
    std::vector<Claim> claims;
    std::vector<ReadyLaunch> launches;
    bool went_backwards;

    bool repeat(Call& call) const;
  };
  using Runs = std::vector<std::shared_ptr<const Run>>;  // the latest first

  std::shared_ptr<const Runs> runs();
  void add(Run run);

  // Each thread that runs the session has its own activations.
  static constexpr size_t kMaxRuns = 16;
  bool usable_;
  std::vector<int> varying_;  // the inputs that are not constants
  std::vector<int> on_host_;  // those of them whose values the adapter reads
  std::mutex mutex_;
  std::shared_ptr<const Runs> runs_ = std::make_shared<Runs>();
};

}  // namespace onnxfuse::ort

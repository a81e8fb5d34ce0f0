// Checks and times every way to run a block. This is what `onnxfuse tune` records.
#pragma once

#include <vector>

#include "plan/planner.hpp"

namespace onnxfuse {

struct Measurement {
  Candidate candidate;
  bool correct;
  double microseconds;  // per launch, among dependent launches on a warm cache
};

// In the heuristic's order. The general kernel is included only where nothing else runs.
std::vector<Measurement> measure(const Block& block, const Device& device);

}  // namespace onnxfuse

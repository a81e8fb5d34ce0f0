// What the cost models of the kernels that serve every family share.
#pragma once

#include "plan/cost.hpp"

namespace onnxfuse::cost {

// The microseconds of a kernel's set-up that no dependent launch hides.
double exposed_start(const Pricing& pricing);

}  // namespace onnxfuse::cost

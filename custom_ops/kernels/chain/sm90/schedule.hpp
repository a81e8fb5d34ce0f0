// What Hopper's kernel for chains decides at launch.
#pragma once

#include "kernels/chain/form.hpp"
#include "kernels/chain/sm90/params.hpp"
#include "kernels/gemm/sm90/schedule.hpp"

namespace onnxfuse::sm90_chain {

struct Variant : Instance {
  int warpgroups;
  bool halo;

  int rows() const { return 64 * warpgroups; }
  // The implicit GEMM that the head is.
  sm90::Variant of_head() const {
    return {{type, rows(), head_columns, false, nullptr}, sm90::Consumers::kSolo, 1, halo, 1};
  }
};

// Its copies and steps are the head's alone.
struct Schedule : sm90::Schedule {
  chain::Form form;
  Step walked_step;  // the head, or without one a stand-in with the body's pixels
};

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90_chain

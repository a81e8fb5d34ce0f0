// What Hopper's kernel for chains decides at launch.
#pragma once

#include "kernels/chain/form.hpp"
#include "kernels/chain/sm90/params.hpp"
#include "kernels/gemm/sm90/schedule.hpp"

namespace onnxfuse::sm90_chain {

inline constexpr Abilities kNeeds = {Ability::kAsyncCopy, Ability::kTma, Ability::kWgmma,
                                     Ability::kRegisterTrading};

struct Variant : Instance {
  int warpgroups;
  bool halo;

  int rows() const { return 64 * warpgroups; }
  std::string name() const {
    return chain::name_of("sm90", type, rows(), {head_columns, tail_columns}, halo);
  }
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

// The parts of a launch.
sm90::Params head_params(const Variant& variant, const sm90::Schedule& plan, const Step& step,
                         bool backwards);
CUtensorMap weight_map(const chain::Terms& terms, int columns);
Far far_of(const Variant& variant, const sm90::Schedule& plan, const chain::Terms& terms,
           int columns);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm90_chain

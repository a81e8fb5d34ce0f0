// What the portable kernel for chains decides at launch.
#pragma once

#include "kernels/chain/form.hpp"
#include "kernels/chain/sm80/params.hpp"
#include "kernels/gemm/pipeline/schedule.hpp"

namespace onnxfuse::sm80_chain {

struct Variant : Instance {
  bool halo;

  // The pipelined GEMM that the head is.
  sm80_gemm::Variant of_head() const {
    return {{type, halo ? sm80_gemm::Feed::kHalo : sm80_gemm::Feed::kGather, kRows, head_columns,
             row_bytes_for(size_of(type), head_columns), chain::kWarpRows, head_columns, nullptr},
            1};
  }
};

struct Schedule {
  chain::Form form;
  sm80_gemm::Schedule head;
  int held_pieces, stages, ring_offset, slots_offset, factors_offset, shared_bytes;
  int resident;  // blocks on a multiprocessor
};

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device);

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

}  // namespace onnxfuse::sm80_chain

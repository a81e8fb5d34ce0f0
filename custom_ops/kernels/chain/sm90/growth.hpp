// Hopper's kernel for a thin convolution that adds channels to a tensor, with the 1x1 convolution
// that then reads all of that tensor, as in DenseNet. They are a head and a tail, with no body.
#pragma once

#include "kernels/chain/sm90/schedule.hpp"

namespace onnxfuse::sm90_chain::growth {

struct Params {
  sm90::Params head, tail;  // the latter has no copies of its own
  int tail_offset;          // in shared memory
  Far far;
  CUtensorMap near_weights;
  int far_channels;
};

// A pair is a warpgroup for the head and one for the tail, with the same 64 rows.
constexpr int most_pairs(int tail_columns) { return tail_columns > 128 ? 1 : 2; }

struct Instance {
  DataType type;
  int head_columns, tail_columns;
  Versions<Params> versions;
};

inline constexpr chain::Widths kWidths[] = {{32, 128}, {64, 256}};

// Its `warpgroups` are pairs.
struct Variant : sm90_chain::Variant {
  Versions<Params> kernel;
};

struct Schedule {
  sm90::Schedule head, tail;  // the latter's steps count the piece that the head makes
  int tail_offset, shared_bytes;
};

// Microseconds.
double estimate(const Variant& variant, const Schedule& plan, const Block& block,
                const Pricing& pricing);

// Adds every variant of one compiled kernel to the table.
void add_variants(KernelTable& table, const Instance& instance);

}  // namespace onnxfuse::sm90_chain::growth

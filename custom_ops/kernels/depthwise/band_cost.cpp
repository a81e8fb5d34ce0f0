// The cost models of the banded depthwise kernels. See plan/cost.hpp.
#include <algorithm>

#include "kernels/depthwise/band.hpp"
#include "plan/cost.hpp"

namespace onnxfuse::band {
namespace {

using namespace cost;

struct Terms {
  // A team's clocks for each row: once, for each product, and for an activation that is no clamp.
  Term row, product, curved_row;
  // Microseconds, once and for each row of the filter.
  Term start, filter_row_start;
  // A factor on the time to move each operand once.
  Term memory;
};

Terms declare(Model model, double row, double product, double start, double filter_row_start,
              double memory) {
  return {model("row", row),
          model("product", product),
          model("curved_row", 60),
          model("start", start),
          model("filter_row_start", filter_row_start),
          model("memory", memory)};
}

const Terms kHopper = declare({"sm90_band"}, 71, 16, 2.4, 0.13, 1.1);
const Terms kPortable = declare({"sm80_band"}, 170, 18, 2.1, 0.2, 1.2);
// The clocks that a portable kernel's step waits for its input, unless other work hides them.
const Term kStepLatency = Model{"sm80_band"}("step_latency", 900);

}  // namespace

double estimate_time(const Shape& shape, const Strips& p, bool portable, int teams,
                     const Block& block, const Pricing& price) {
  const Terms& terms = portable ? kPortable : kHopper;
  // A span of one filter row is eight products for each of 64 by 8 sums, on a quarter of the cores.
  const double product = std::max(price[terms.product], 4 * tensor_clocks(kColumns * 8, 16, price));
  const double row = price[terms.row] + product * shape.height * shape.spans +
                     price[terms.curved_row] * !block.layer().epilogue.first.is_clamp();
  const double clocks = rows_of_team(shape, p) *
                        overlapped(teams * row, portable ? price[kStepLatency] / kStepRows : 0);
  return (portable ? stand_in(price) : 1) *
         (price[terms.start] + price[terms.filter_row_start] * shape.height +
          overlapped(from_clocks(clocks, price), price[terms.memory] * memory(block, price)));
}

}  // namespace onnxfuse::band

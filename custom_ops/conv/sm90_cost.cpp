// The cost model of the Hopper implicit-GEMM kernel.
#include "conv/cost.hpp"
#include "conv/sm90_schedule.hpp"

namespace onnxfuse::sm90 {

double predict(const Variant& variant, const Schedule& plan, const ConvProblem& problem,
               const Device& device) {
  const double rounds = ceil_div(plan.tiles * variant.split, device.multiprocessors);
  const double copies = ceil_div(plan.copies, variant.split),
               steps = copies * plan.steps / plan.copies;
  const double products = steps * plan.row_bytes / 32 * variant.tile_rows() / 64 *
                          std::fmax(variant.columns / 2, 16 + variant.columns / 4);
  const double loads = (copies * plan.copy_rows * 128 +
                        (plan.resident_weights ? 0 : steps * plan.weight_stage_bytes)) /
                       45;
  const double epilogue = variant.tile_rows() * variant.columns / 20.0 + 300;
  const int overlap = variant.blocks_per_sm * (variant.consumers == Consumers::kPingPong ? 2 : 1);
  const double main = cost::overlapped(products, loads) + steps * 30;
  const double clocks =
      overlap > 1 ? (rounds - 1) * std::fmax(main, (main + epilogue) / overlap) + main + epilogue
                  : rounds * (main + epilogue);
  return 2 + (variant.split > 1 ? 0.7 : 0) + (plan.shared_bytes > 114000 ? 1 : 0) +
         cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
}

}  // namespace onnxfuse::sm90

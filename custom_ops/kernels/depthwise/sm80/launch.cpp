// The host side of the portable family's tensor-core depthwise kernels.
#include "kernels/device/launch.hpp"

#include <algorithm>

#include "kernels/depthwise/sm80/band.hpp"
#include "kernels/depthwise/sm80/schedule.hpp"
#include "kernels/epilogue/features.hpp"

namespace onnxfuse::sm80_depthwise {
namespace {

constexpr int kMostResidentBlocks = 16;  // the lowest limit of these GPUs
constexpr int kEnoughThreads = 512;      // on a multiprocessor

// These two lay out shared memory for `stages`, and return its size.
int plan_plain(const Variant& variant, Params& p) {
  const int lane_step = p.row_bytes * variant.stride;
  p.source.chunks = Divisor(p.row_bytes / 16);
  p.swizzle_shift = lane_step > 128 ? 4 : 3, p.swizzle_mask = std::min(lane_step, 128) - 16;
  p.line_bytes = round_up((p.box_width << p.stacked) * p.row_bytes, 128);
  p.stage_bytes = p.box_height * p.line_bytes;
  return p.stages * p.stage_bytes;
}

int plan_expansion(const ConvProblem& expansion, Params& p) {
  Expand& e = p.expand;
  const int channels = p.row_bytes / 2;
  e.epilogue = CommonEpilogue(expansion.epilogue);
  e.products = ceil_div(p.source.channels, 16);
  e.pitch = e.products * 32 + 16;  // an odd number of chunks, against bank conflicts
  p.source.chunks = Divisor(2 * e.products);
  p.stage_bytes = round_up(p.box_pixels * e.pitch, 128);
  e.weights_offset = p.stages * p.stage_bytes;
  e.planes_offset = e.weights_offset + channels * e.pitch;
  e.bias_offset = e.planes_offset + channels / 8 * plane_bytes(p.box_pixels);
  return e.bias_offset + channels * int(sizeof(float));
}

std::optional<Schedule> schedule(const Variant& variant, const Block& block, const Device& device) {
  const auto tiling = divide(variant, variant.channels, block);
  if (!tiling) return {};
  const ConvProblem &problem = block.layer(), &first = block.steps.front().layer;
  const bool expands = variant.form == Form::kExpanded;
  Schedule plan{{*tiling}};
  Params& p = plan.params;
  const int64_t step = size_of(variant.type) * p.dilation.value();
  p.borders = borders_of(problem);
  p.source.channels = int(first.channels), p.source.pitch = int(first.input_pitch());
  p.source.row_step = step * p.borders.width * p.source.pitch;
  p.output_row_step = step * problem.axes[2].output * problem.output_pitch();
  plan.threads = 2 * p.row_bytes;
  const bool turing = family_of(device) == Family::kSm75;
  // Returns the threads that a multiprocessor then holds.
  const auto with_stages = [&](int stages) {
    p.stages = stages;
    plan.shared_bytes = expands ? plan_expansion(first, p) : plan_plain(variant, p);
    const int resident =
        std::min({threads_per_sm(variant.form, variant.size, turing) / plan.threads,
                  device.blocks_that_fit(plan.shared_bytes), kMostResidentBlocks});
    plan.blocks = share_out(p, device.multiprocessors * resident);
    return resident * plan.threads;
  };
  // One stage serves where every tile has a resident block of its own. A second is worth less than
  // the blocks that it displaces, unless enough of them remain, and nothing without cp.async.
  const int threads = with_stages(1);
  if (threads == 0) return {};
  if (!turing && p.tile_step < p.tiles && with_stages(2) < std::min(threads, kEnoughThreads))
    with_stages(1);
  if (!has_gate(block)) return plan;
  plan.gate = sm80_excite::schedule(block, p.tiles_per_sample(), device);
  if (!plan.gate) return {};
  plan.workspace_bytes = plan.gate->sum_bytes();
  return plan;
}

void run(const Variant& variant, Schedule& plan, const Block& block, const Queue& queue) {
  Params& p = plan.params;
  const ConvBuffers& first = block.steps.front().buffers;
  keep_slabs_together(variant, block.layer(), p, plan.blocks);
  bind(p, block, queue);
  p.bytes = ByteStage(block.layer(), block.main().buffers);
  p.source.data = first.get(Operand::kX);
  if (variant.form == Form::kExpanded)
    p.expand.weights = first.get(Operand::kW), p.expand.bias = first.get<float>(Operand::kB);
  launch(variant.function,
         {dim3(plan.blocks), dim3(plan.threads), plan.shared_bytes, 1, p.backwards != 0},
         queue.device, queue.stream, p);
  if (plan.gate) sm80_excite::run(*plan.gate, block, queue);
}

}  // namespace

void add_variants(KernelTable& table, const Instance& instance) {
  const Features epilogue =
      is_general(instance.rows, instance.stride) ? kGeneralEpilogue : kCommonEpilogue;
  for (const int channels : instance.form == Form::kExpanded ? std::vector{32, 64, 96, 128}
                            : instance.form == Form::kBytes  ? std::vector{32, 64, 128}
                                                             : std::vector{16, 32, 64})
    table.add({"sm80_" + name_of(instance, channels), mma_for(instance.type),
               patterns_of(instance, epilogue)},
              Variant{instance, channels}, KernelFunctions{schedule, estimate, run});
}

void add_kernels(KernelTable& table) {
  for (auto add : {add_f16, add_bf16, add_int8, sm80_band::add_kernels}) add(table);
}

}  // namespace onnxfuse::sm80_depthwise

// Entry points that list, run and measure single convolution kernels, for tuning and for tests.
#include <algorithm>
#include <cmath>

#include "api/measure.hpp"
#include "api/reply.hpp"
#include "core/error.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

// {"kernels": [{...}, ...]}, where `fields` gives the inside of each entry.
template <class Items, class Fields> std::string kernel_list(const Items& items, Fields fields) {
  std::string list;
  for (const auto& item : items) list += (list.empty() ? "{" : ", {") + fields(item) + "}";
  return "{\"kernels\": [" + list + "]}";
}

std::string name_field(const ConvKernel& kernel) {
  return "\"name\": " + json_string(kernel.name());
}

std::string candidate_fields(const RankedKernel& candidate) {
  return join_text(name_field(*candidate.kernel), ", \"predicted\": ", candidate.microseconds);
}

// The heuristic is pure, so without a GPU it can still say what an H100 would run.
const Device& current_or_nominal_device() {
  static const Device nominal{0, "NVIDIA H100", 90, 132, 227 << 10, 50 << 20};
  try {
    return current_device();
  } catch (const DeviceError&) {
    return nominal;
  }
}

ConvProblem parse(const char* text) {
  require(text != nullptr, "the problem is a null pointer");
  return problem_from_text(text);
}

}  // namespace

// The kernels that can run `problem`, best first; every kernel for an empty string.
ONNXFUSE_EXPORT const char* OnnxfuseKernels(const char* problem) {
  return reply([&] {
    if (problem && !*problem)
      return kernel_list(conv_kernels(), [](const auto& kernel) { return name_field(*kernel); });
    return kernel_list(rank_kernels(parse(problem), current_or_nominal_device()), candidate_fields);
  });
}

ONNXFUSE_EXPORT const char* OnnxfuseMeasure(const char* problem) {
  return reply([&] {
    const ConvProblem parsed = parse(problem);
    return kernel_list(measure(parsed, current_device()), [](const Measurement& result) {
      return join_text(
          candidate_fields(result.candidate), ", \"correct\": ", result.correct ? "true" : "false",
          ", \"microseconds\": ",
          std::isfinite(result.microseconds) ? join_text(result.microseconds) : "null");
    });
  });
}

// Runs one kernel to completion. `pointers` holds FusedConv's first eleven inputs, its
// output, the shortcut and its weights, MobileConv's last six inputs, and its gate.
ONNXFUSE_EXPORT const char* OnnxfuseLaunch(const char* problem, const char* kernel,
                                           void* const* pointers) {
  return reply([&] {
    const ConvProblem parsed = parse(problem);
    require(kernel && pointers, "the kernel's name and the pointers must not be null");
    const auto ranked = rank_kernels(parsed, current_device());
    const auto found =
        std::ranges::find(ranked, kernel, [](auto& entry) { return entry.kernel->name(); });
    require(found != ranked.end(), "the kernel '", kernel, "' cannot run the problem ", problem);
    const ConvPlan plan(parsed, current_device(), found->kernel);
    const auto floats = [&](int i) { return static_cast<const float*>(pointers[i]); };
    DeviceMemory memory;
    plan.run({.input = pointers[0],
              .weights = pointers[1],
              .input_scale = floats(8),
              .input_shift = floats(9),
              .input_gate = pointers[10],
              .epilogue = {floats(2), pointers[3], floats(4), floats(5), floats(6), floats(7)},
              .output = pointers[11],
              .workspace = memory.allocate(plan.workspace_bytes()),
              .expand = {pointers[14], floats(15)},
              .squeeze = {pointers[16], floats(17)},
              .excite = {pointers[18], floats(19)},
              .shortcut_input = pointers[12],
              .shortcut_weights = pointers[13],
              .gate_output = pointers[20]},
             cudaStreamLegacy);
    check_cuda(cudaStreamSynchronize(cudaStreamLegacy), kernel);
    return std::string("{}");
  });
}

}  // namespace onnxfuse

// Entry points that list, run and measure single convolution kernels, for tuning and for tests.
#include <algorithm>
#include <cmath>

#include "api/measure.hpp"
#include "api/reply.hpp"
#include "api/runner.hpp"
#include "core/error.hpp"
#include "ops/block_text.hpp"

namespace onnxfuse {
namespace {

// {"kernels": [{...}, ...]}, where `fields` gives the inside of each entry.
template <class Items, class Fields> std::string kernel_list(const Items& items, Fields fields) {
  const auto entry = [&](const auto& item) { return join_text("{", fields(item), "}"); };
  return join_text(R"({"kernels": )", json_list(items, entry), "}");
}

template <class Enum, size_t N>
std::string names_in(Flags<Enum> flags, const std::string_view (&names)[N]) {
  std::vector<std::string_view> present;
  for (size_t i = 0; i < N; ++i)
    if (flags.has(Enum(i))) present.push_back(names[i]);
  return json_list(present, json_string);
}

std::string declaration_fields(const std::unique_ptr<const ConvKernel>& kernel) {
  const auto& [name, needs, patterns] = kernel->declaration();
  const auto steps = [](const Pattern& pattern) {
    return json_list(
        pattern, [](const StepPattern& step) { return names_in(step.features, kFeatureNames); });
  };
  return join_text("\"name\": ", json_string(name), ", \"needs\": ", names_in(needs, kAbilityNames),
                   ", \"patterns\": ", json_list(patterns, steps));
}

std::string candidate_fields(const Candidate& candidate) {
  return join_text("\"name\": ", json_string(candidate.name()),
                   ", \"predicted\": ", candidate.microseconds);
}

Block parse(const char* text) {
  require(text != nullptr, "the problem is a null pointer");
  return block_from_text(text);
}

const Device& usable_device() {
  require_code_for(current_device());
  return current_device();
}

// `name` is an operand's, with "STEP." ahead of it for any step but the main one.
const void*& address_in(Block& block, std::string_view name) {
  const size_t dot = name.find('.');
  const auto* operand =
      std::ranges::find(kOperandNames, name.substr(dot == name.npos ? 0 : dot + 1));
  require(operand != std::end(kOperandNames), "'", name, "' names no operand");
  return block.address(name.substr(0, dot == name.npos ? 0 : dot),
                       Operand(operand - kOperandNames));
}

}  // namespace

// The ways to run `problem`, best first; every kernel's declaration for an empty string.
ONNXFUSE_EXPORT const char* OnnxfuseKernels(const char* problem) {
  return reply([&] {
    if (problem && !*problem) return kernel_list(conv_kernels(), declaration_fields);
    const Block block = parse(problem);
    const Device& device = current_or_nominal_device();
    return kernel_list(rank_candidates(block, device), [&](const Candidate& candidate) {
      const ConvPlan plan(block, device, candidate.kernel);
      return join_text(candidate_fields(candidate),
                       plan.prepares_input() ? R"(, "prepares_input": true)" : "",
                       plan.finishes_output() ? R"(, "finishes_output": true)" : "");
    });
  });
}

ONNXFUSE_EXPORT const char* OnnxfuseMeasure(const char* problem) {
  return reply([&] {
    const Block block = parse(problem);
    return kernel_list(measure(block, usable_device()), [](const Measurement& result) {
      return join_text(
          candidate_fields(result.candidate), ", \"correct\": ", result.correct ? "true" : "false",
          ", \"microseconds\": ",
          std::isfinite(result.microseconds) ? join_text(result.microseconds) : "null");
    });
  });
}

// Runs one candidate to completion, on `count` operands that are given by name.
ONNXFUSE_EXPORT const char* OnnxfuseLaunchNamed(const char* problem, const char* candidate,
                                                int count, const char* const* names,
                                                void* const* addresses) {
  return reply([&] {
    Block block = parse(problem);
    require(candidate && names && addresses, "the kernel's name and the operands must not be null");
    for (int i = 0; i < count; ++i) address_in(block, names[i]) = addresses[i];
    const Device& device = usable_device();
    const auto ranked = rank_candidates(block, device);
    const auto found = std::ranges::find(ranked, std::string_view(candidate), &Candidate::name);
    require(found != ranked.end(), "the kernel '", candidate, "' cannot run the problem ", problem);
    Runner runner(device, cudaStreamLegacy);
    runner.run(block, ConvPlan(block, device, found->kernel));
    check_cuda(cudaStreamSynchronize(cudaStreamLegacy), candidate);
    return std::string("{}");
  });
}

}  // namespace onnxfuse

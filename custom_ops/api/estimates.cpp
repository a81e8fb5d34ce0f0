// Entry points for fitting the cost models: their terms, and their estimates with other values of
// those, for any device.
#include <cmath>

#include "api/reply.hpp"
#include "core/error.hpp"
#include "ops/block_text.hpp"
#include "plan/cost.hpp"
#include "plan/planner.hpp"

namespace onnxfuse {

// A Device as C has it.
struct DeviceFacts {
  const char* name;
  int capability, multiprocessors, shared_bytes_per_block, l2_bytes;
  double clocks_per_microsecond, memory_bytes_per_microsecond;
};

namespace {

Device device_from(const DeviceFacts& facts) {
  require(facts.name && facts.multiprocessors > 0 && facts.shared_bytes_per_block > 0 &&
              facts.l2_bytes > 0 && facts.clocks_per_microsecond > 0 &&
              facts.memory_bytes_per_microsecond > 0,
          "a device needs a name, and positive sizes and rates");
  return {.name = facts.name,
          .capability = facts.capability,
          .multiprocessors = facts.multiprocessors,
          .shared_bytes_per_block = facts.shared_bytes_per_block,
          .l2_bytes = facts.l2_bytes,
          .clocks_per_microsecond = facts.clocks_per_microsecond,
          .memory_bytes_per_microsecond = facts.memory_bytes_per_microsecond};
}

Family family_named(std::string_view name) {
  for (const Family family : kFamilies)
    if (name == name_of(family)) return family;
  throw InvalidArgument(join_text("'", name, "' is no family"));
}

// A position in the table of kernels, or -1 to run a block as its parts.
const ConvKernel* candidate_at(int index) {
  require(index >= -1 && index < int(conv_kernels().size()), "there is no kernel ", index);
  return index < 0 ? nullptr : conv_kernels()[index].get();
}

}  // namespace

// The terms' names and start values, and each family's fitted values, all in one order.
ONNXFUSE_EXPORT const char* OnnxfuseTerms() {
  return reply([] {
    const auto number = [](double value) { return join_text(value); };
    const auto name = [](const cost::TermInfo& term) { return json_string(term.name); };
    const auto start = [&](const cost::TermInfo& term) { return number(term.start); };
    const auto tables = [&](bool quantized) {
      return json_list(kFamilies, [&](Family family) {
        return join_text("[", json_string(name_of(family)), ", ",
                         json_list(cost::fitted_values(family, quantized), number), "]");
      });
    };
    return join_text(R"({"names": )", json_list(cost::terms(), name), R"(, "start": )",
                     json_list(cost::terms(), start), R"(, "fitted": )", tables(false),
                     R"(, "fitted_int8": )", tables(true), "}");
  });
}

// The current GPU's DeviceFacts, or an H100's if there is none, and the family that it is planned
// as.
ONNXFUSE_EXPORT const char* OnnxfuseDeviceFacts() {
  return reply([] {
    const Device& device = current_or_nominal_device();
    return join_text(R"({"name": )", json_string(device.name), R"(, "capability": )",
                     device.capability, R"(, "multiprocessors": )", device.multiprocessors,
                     R"(, "shared_bytes_per_block": )", device.shared_bytes_per_block,
                     R"(, "l2_bytes": )", device.l2_bytes, R"(, "clocks_per_microsecond": )",
                     device.clocks_per_microsecond, R"(, "memory_bytes_per_microsecond": )",
                     device.memory_bytes_per_microsecond, R"(, "family": )",
                     json_string(name_of(family_of(device))), "}");
  });
}

// Fills microseconds[set][candidate] from values[set][term], with NaN where it cannot run.
ONNXFUSE_EXPORT const char* OnnxfuseEstimate(const DeviceFacts* facts, const char* family,
                                             const char* problem, int candidate_count,
                                             const int* candidates, int set_count,
                                             const double* values, double* microseconds) {
  return reply([&] {
    require(facts && family && problem && candidates && values && microseconds,
            "an argument is a null pointer");
    const Device device = device_from(*facts);
    const Block block = block_from_text(problem);
    const size_t terms = cost::terms().size();
    for (int set = 0; set < set_count; ++set) {
      const Pricing pricing{device, family_named(family), {values + set * terms, terms}};
      for (int i = 0; i < candidate_count; ++i)
        *microseconds++ = estimate(candidate_at(candidates[i]), block, pricing).value_or(NAN);
    }
    return std::string("{}");
  });
}

}  // namespace onnxfuse

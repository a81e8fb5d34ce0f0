#include "api/reply.hpp"
#include "core/error.hpp"
#include "ops/spec/table.hpp"

namespace onnxfuse {

// The latest revision, and each op's inputs, outputs and attributes by name.
ONNXFUSE_EXPORT const char* OnnxfuseOps() {
  const auto name_of = [](const Parameter& parameter) {
    return json_string(parameter.refused ? "" : parameter.name);
  };
  const auto describe = [&](const OpSpec& op) {
    return join_text(R"({"name": )", json_string(op.name), R"(, "inputs": )",
                     json_list(op.inputs, name_of), R"(, "outputs": )",
                     json_list(op.outputs, name_of), R"(, "attributes": )",
                     json_list(op.attributes, json_string), "}");
  };
  return reply([&] {
    return join_text(R"({"revision": )", kRevision, R"(, "ops": )", json_list(op_table(), describe),
                     "}");
  });
}

}  // namespace onnxfuse

// The ops of docs/ops.md. Registration follows this table, and an adapter reaches a node's inputs
// and attributes only through it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace onnxfuse {

// The latest revision that the library runs.
inline constexpr int64_t kRevision = 4;

// A parameter's element type, given the node's type T. The input and the output may each be float32
// instead.
enum class Holds { kT, kTOrFloat, kOutput, kFloat, kInt32, kInt64 };
enum class Arity { kOne, kOptional, kSeveral };

struct Parameter {
  std::string_view name;
  Holds holds;
  Arity arity = Arity::kOne;
  bool on_host = false;  // the adapter reads its values
  bool refused = false;  // it only keeps a position that other ops use
};

struct OpSpec {
  const char* name;
  std::vector<Parameter> inputs, outputs;
  std::vector<std::string> attributes;  // besides `revision`

  // The position of an input, or -1 if none of the op's first `count` has this name.
  int position_of(std::string_view input, size_t count = SIZE_MAX) const {
    for (size_t i = 0; i < count && i < inputs.size(); ++i)
      if (inputs[i].name == input) return int(i);
    return -1;
  }
};

const std::vector<OpSpec>& op_table();

}  // namespace onnxfuse

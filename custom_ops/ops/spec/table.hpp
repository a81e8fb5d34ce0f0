// The ops of docs/ops.md. Registration follows this table, and an adapter reaches a node's inputs
// and attributes only through it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/data_type.hpp"

namespace onnxfuse {

// The latest revision that the library runs.
inline constexpr int64_t kRevision = 10;

// One choice of types for a node.
struct Signature {
  DataType type, input, output;  // the first is T of docs/ops.md
};

// A parameter's element type, given the node's signature.
// kWeights and kBias are T and float32, or int8 and int32 where T is uint8.
enum class Holds { kT, kInput, kOutput, kWeights, kBias, kFloat, kInt8, kInt32, kInt64 };
enum class Arity { kOne, kOptional, kSeveral };

struct Parameter {
  std::string name;
  Holds holds;
  Arity arity = Arity::kOne;
  bool on_host = false;  // the adapter reads its values
  bool refused = false;  // it only keeps a position that other ops use
};

// Each float type throughout.
std::vector<Signature> float_signatures();

struct OpSpec {
  const char* name;
  std::vector<Parameter> inputs, outputs;
  std::vector<std::string> attributes;  // besides `revision`
  // ONNX Runtime infers a node's output type from the first of these that its inputs match.
  std::vector<Signature> signatures = float_signatures();

  bool has_attribute(std::string_view attribute) const {
    return std::ranges::find(attributes, attribute) != attributes.end();
  }
  // The position of an input, or -1 if none of the op's first `count` has this name.
  int position_of(std::string_view input, size_t count = SIZE_MAX) const {
    for (size_t i = 0; i < count && i < inputs.size(); ++i)
      if (inputs[i].name == input) return int(i);
    return -1;
  }
};

const std::vector<OpSpec>& op_table();

// ConvChain has, for each of these prefixes in turn, kLinkInputs inputs after X, and one output.
// The first is the last link's. The inputs after all those are of one link each.
inline constexpr const char* kLinkPrefixes[] = {"", "conv1_", "conv2_"};
inline constexpr int kLinkInputs = 12;

}  // namespace onnxfuse

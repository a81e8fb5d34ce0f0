// A node's attributes, as ONNX Runtime presents them while it creates the node's kernel.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/table.hpp"
#include "ort/abi.hpp"

namespace onnxfuse::ort {

// An attribute that is absent reads as nothing or as empty. One of the wrong type, or out of range,
// throws InvalidArgument, except that floats() and texts() cannot tell it from an empty list. So
// does one that is set although the op table does not list it for this op.
class Node {
 public:
  Node(const OrtKernelInfo* info, const OpSpec& spec)
      : info_(info), spec_(spec), read_(spec.attributes.size()) {}

  std::string name() const;
  size_t input_count() const;
  size_t output_count() const;
  bool is_constant(size_t input) const;
  const OpSpec& spec() const { return spec_; }
  // Whether the node has an attribute of this name, of any type.
  bool is_set(const char* name) const;

  std::optional<int64_t> integer(const char* name) const;
  std::optional<float> real(const char* name) const;
  std::optional<std::string> text(const char* name) const;
  std::vector<int64_t> integers(const char* name, int64_t lowest, int64_t highest) const;
  std::vector<float> floats(const char* name) const;
  std::vector<std::string> texts(const char* name) const;

  // An int of 0 or 1; false when absent.
  bool flag(const char* name) const;
  // The position of a string among `values`; 0 when absent.
  int choice(const char* name, std::initializer_list<std::string_view> values) const;

  // Throws if the op table lists an attribute that nothing has asked for.
  void check_all_were_read() const;

 private:
  // Comes before each reading.
  void note(const char* name) const;

  const OrtKernelInfo* info_;
  const OpSpec& spec_;
  mutable std::vector<bool> read_;  // for each of the op's attributes
};

}  // namespace onnxfuse::ort

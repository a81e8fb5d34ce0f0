// A node's attributes, as ONNX Runtime presents them while it creates the node's kernel.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ort/abi.hpp"

namespace onnxfuse::ort {

// An attribute that is absent reads as nothing or as empty. One of the wrong type, or out of range,
// throws InvalidArgument, except that floats() and texts() cannot tell it from an empty list.
class Node {
 public:
  explicit Node(const OrtKernelInfo* info) : info_(info) {}

  std::string name() const;
  size_t input_count() const;
  size_t output_count() const;
  bool is_constant(size_t input) const;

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

 private:
  const OrtKernelInfo* info_;
};

}  // namespace onnxfuse::ort

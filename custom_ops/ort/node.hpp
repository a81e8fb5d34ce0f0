// A node's attributes, as ONNX Runtime presents them while it creates the node's kernel.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/spec/table.hpp"
#include "ort/abi.hpp"

namespace onnxfuse::ort {

// An attribute that is absent reads as nothing or as empty. One of the wrong type, or out of range,
// throws InvalidArgument, except that floats() and texts() cannot tell it from an empty list. So
// does one that is set although the op table does not list it for this op.
class Node {
 public:
  Node(const OrtKernelInfo* info, const OpSpec& spec)
      : info_(info), spec_(spec), read_(spec.attributes.size()) {}

  // One link of this ConvChain node, as a node of the op `spec`. `slot` indexes kLinkPrefixes.
  Node link(const OpSpec& spec, int slot) const;

  std::string name() const;
  size_t input_count() const;
  size_t output_count() const;
  bool is_constant(size_t input) const;
  const OpSpec& spec() const { return spec_; }
  // The position of an input, or -1 if the op has none of this name.
  int position_of(std::string_view input) const;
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
  // Refuses any listed attribute that is set although nothing has asked for it.
  void refuse_unread() const;

 private:
  std::string full_name(const char* name) const { return kLinkPrefixes[slot_] + std::string(name); }
  // Comes before each reading. Returns the attribute's full name.
  std::string note(const char* name) const;

  const OrtKernelInfo* info_;
  const OpSpec& spec_;
  mutable std::vector<bool> read_;  // for each of the op's attributes
  const Node* chain_ = nullptr;
  int slot_ = 0;
};

// Where a link of a ConvChain finds its input of this name, or -1.
int link_position(const OpSpec& chain, int slot, std::string_view input);

}  // namespace onnxfuse::ort

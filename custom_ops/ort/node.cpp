#include "ort/node.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/json.hpp"
#include "ort/status.hpp"

namespace onnxfuse::ort {
namespace {

// ONNX Runtime gives one error code for an absent attribute and for one of another type. Only the
// text tells them apart.
bool has_other_type(OrtStatus* failure) {
  return take_message(failure).find("type") != std::string::npos;
}

bool found(OrtStatus* status, const std::string& name, const char* type) {
  if (!status) return true;
  require(!has_other_type(status), "attribute ", name, " must be of type ", type);
  return false;
}

// A list getter presents an attribute of any other type as an empty list.
template <class T, class Getter>
std::optional<std::vector<T>> read_array(Getter get, const OrtKernelInfo* info,
                                         const std::string& name, const char* type) {
  size_t size = 0;
  if (!found(get(info, name.c_str(), nullptr, &size), name, type)) return {};
  std::vector<T> values(size);
  if (size > 0) check(get(info, name.c_str(), values.data(), &size));
  return values;
}

}  // namespace

int link_position(const OpSpec& chain, int slot, std::string_view input) {
  if (const int position = chain.position_of(input, 1 + kLinkInputs); position >= 0)
    return position > 0 ? position + slot * kLinkInputs : position;
  const std::string_view prefix = kLinkPrefixes[slot];
  for (size_t i = 1 + std::size(kLinkPrefixes) * kLinkInputs; i < chain.inputs.size(); ++i)
    if (const std::string_view name = chain.inputs[i].name;
        name.starts_with(prefix) && name.substr(prefix.size()) == input)
      return int(i);
  return -1;
}

Node Node::link(const OpSpec& spec, int slot) const {
  Node link(info_, spec);
  link.chain_ = this, link.slot_ = slot;
  return link;
}

std::string Node::name() const {
  size_t size = 0;
  check(KernelInfo_GetNodeName(info_, nullptr, &size));
  std::string name(size, '\0');
  check(KernelInfo_GetNodeName(info_, name.data(), &size));
  name.pop_back();
  return name;
}

size_t Node::input_count() const {
  size_t count = 0;
  check(KernelInfo_GetInputCount(info_, &count));
  return count;
}

size_t Node::output_count() const {
  if (chain_) return 1;
  size_t count = 0;
  check(KernelInfo_GetOutputCount(info_, &count));
  return count;
}

bool Node::is_constant(size_t input) const {
  if (input >= input_count()) return false;
  int constant = 0;
  const OrtValue* value = nullptr;
  check(KernelInfoGetConstantInput_tensor(info_, input, &constant, &value));
  return constant != 0;
}

int Node::position_of(std::string_view input) const {
  return chain_ ? link_position(chain_->spec_, slot_, input) : spec_.position_of(input);
}

bool Node::is_set(const char* name) const {
  int64_t value = 0;
  OrtStatus* status = KernelInfoGetAttribute_int64(info_, full_name(name).c_str(), &value);
  return !status || has_other_type(status);
}

std::string Node::note(const char* name) const {
  const Node& owner = chain_ ? *chain_ : *this;
  const std::vector<std::string>& names = owner.spec_.attributes;
  std::string full = full_name(name);
  const auto listed = std::ranges::find(names, full);
  if (listed != names.end() && spec_.has_attribute(name))
    owner.read_[listed - names.begin()] = true;
  else if (full != "revision")
    require(!is_set(name), "attribute ", full, " is set, but this op has none");
  return full;
}

void Node::refuse_unread() const {
  for (size_t i = 0; i < read_.size(); ++i) {
    const std::string& name = spec_.attributes[i];
    require(read_[i] || !is_set(name.c_str()), "attribute ", name, " is set, but has no use here");
    read_[i] = true;
  }
}

void Node::check_all_were_read() const {
  for (size_t i = 0; i < read_.size(); ++i)
    if (!read_[i])
      throw std::logic_error("the op table lists the attribute " + spec_.attributes[i] +
                             ", which is never read");
}

std::optional<int64_t> Node::integer(const char* attribute) const {
  const std::string name = note(attribute);
  int64_t value = 0;
  if (!found(KernelInfoGetAttribute_int64(info_, name.c_str(), &value), name, "int")) return {};
  return value;
}

std::optional<float> Node::real(const char* attribute) const {
  const std::string name = note(attribute);
  float value = 0;
  if (!found(KernelInfoGetAttribute_float(info_, name.c_str(), &value), name, "float")) return {};
  return value;
}

std::optional<std::string> Node::text(const char* attribute) const {
  const std::string name = note(attribute);
  const auto terminated = read_array<char>(KernelInfoGetAttribute_string, info_, name, "string");
  if (!terminated) return {};
  return std::string(terminated->begin(), terminated->end() - 1);
}

std::vector<int64_t> Node::integers(const char* attribute, int64_t lowest, int64_t highest) const {
  const std::string name = note(attribute);
  const auto values = read_array<int64_t>(KernelInfoGetAttributeArray_int64, info_, name, "ints");
  if (!values) return {};
  require(!values->empty(), "attribute ", name, " must be of type ints, and not empty");
  for (const int64_t value : *values)
    require(value >= lowest && value <= highest, "attribute ", name, " holds ", value,
            ", but its values must be from ", lowest, " to ", highest);
  return *values;
}

std::vector<float> Node::floats(const char* attribute) const {
  const std::string name = note(attribute);
  const auto values = read_array<float>(KernelInfoGetAttributeArray_float, info_, name, "floats");
  if (!values) return {};
  for (const float value : *values) require(value == value, "attribute ", name, " holds NaN");
  return *values;
}

std::vector<std::string> Node::texts(const char* attribute) const {
  const std::string name = note(attribute);
  if (!reads_text_lists) return {};
  OrtAllocator* allocator = nullptr;
  check(GetAllocatorWithDefaultOptions(&allocator));
  char** items = nullptr;
  size_t count = 0;
  OrtStatus* status =
      KernelInfoGetAttributeArray_string(info_, name.c_str(), allocator, &items, &count);
  if (!found(status, name, "strings") || !items) return {};
  std::vector<std::string> values(items, items + count);
  for (size_t i = 0; i < count; ++i) check(AllocatorFree(allocator, items[i]));
  check(AllocatorFree(allocator, items));
  return values;
}

bool Node::flag(const char* name) const {
  const int64_t value = integer(name).value_or(0);
  require(value == 0 || value == 1, "attribute ", name, " is ", value, ", but must be 0 or 1");
  return value == 1;
}

int Node::choice(const char* name, std::initializer_list<std::string_view> values) const {
  const auto value = text(name);
  if (!value) return 0;
  const auto match = std::ranges::find(values, *value);
  if (match != values.end()) return int(match - values.begin());
  std::string known;
  for (const auto option : values) known += join_text(known.empty() ? "" : ", ", option);
  throw InvalidArgument(
      join_text("attribute ", name, " is ", json_string(*value), ", but must be one of: ", known));
}

}  // namespace onnxfuse::ort

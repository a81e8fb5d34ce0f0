// Failures inside the library. Each entry point turns them into a status; none crosses the C ABI.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace onnxfuse {

// The node, its tensors or the caller's arguments are at fault.
struct InvalidArgument : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// CUDA or the device is at fault.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// No text goes through a stream, which would follow the host's locale, and would bring most of
// libstdc++ into a release. A type of ours adds an overload.
std::string text_of(double number);  // to six digits

template <class Value> std::string text_of(const Value& value) {
  if constexpr (std::is_same_v<Value, char>)
    return {value};
  else if constexpr (std::is_floating_point_v<Value>)
    return text_of(double(value));
  else if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>)
    return std::to_string(+value);
  else
    return std::string(value);
}

// One part of a text, whatever its type. Writing them all in one place keeps that code out of every
// caller, where it took longer to compile than the caller's own.
class TextPart {
 public:
  template <class Value>
  TextPart(const Value& value)
      : value_(&value),
        write_([](const void* part) { return text_of(*static_cast<const Value*>(part)); }) {}
  TextPart(const char* text);

  std::string text() const { return write_(value_); }

 private:
  const void* value_;
  std::string (*write_)(const void*);
};

std::string join_parts(std::initializer_list<TextPart> parts);
[[noreturn]] void refuse_with(std::initializer_list<TextPart> parts);

template <class... Parts> std::string join_text(const Parts&... parts) {
  return join_parts({parts...});
}

template <class... Parts> void require(bool condition, const Parts&... message) {
  if (!condition) refuse_with({message...});
}

}  // namespace onnxfuse

// Failures inside the library. Each entry point turns them into a status; none crosses the C ABI.
#pragma once

#include <initializer_list>
#include <ostream>
#include <stdexcept>
#include <string>

namespace onnxfuse {

// The node, its tensors or the caller's arguments are at fault.
struct InvalidArgument : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// CUDA or the device is at fault.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One part of a text, whatever its type. Writing them all in one place keeps the streams' code out
// of every caller, where it took longer to compile than the caller's own.
class TextPart {
 public:
  template <class Value>
  TextPart(const Value& value)
      : value_(&value), write_([](std::ostream& stream, const void* part) {
          stream << *static_cast<const Value*>(part);
        }) {}
  TextPart(const char* text);

  void write(std::ostream& stream) const { write_(stream, value_); }

 private:
  const void* value_;
  void (*write_)(std::ostream&, const void*);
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

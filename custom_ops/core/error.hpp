// Failures inside the library. Each entry point turns them into a status; none crosses the C ABI.
#pragma once

#include <sstream>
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

template <class... Parts> std::string join_text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts> void require(bool condition, const Parts&... message) {
  if (!condition) throw InvalidArgument(join_text(message...));
}

}  // namespace onnxfuse

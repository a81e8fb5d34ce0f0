// Turns ONNX Runtime's statuses into exceptions.
#pragma once

#include <stdexcept>
#include <string>

#include "ort/abi.hpp"

namespace onnxfuse::ort {

// Releases a failure and returns its text.
inline std::string take_message(OrtStatus* status) {
  std::string message = GetErrorMessage(status);
  ReleaseStatus(status);
  return message;
}

inline void check(OrtStatus* status) {
  if (status) throw std::runtime_error(take_message(status));
}

}  // namespace onnxfuse::ort

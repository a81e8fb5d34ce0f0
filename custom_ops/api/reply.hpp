// What the Onnxfuse* entry points share. Each returns UTF-8 JSON, and {"error": "..."} on failure.
#pragma once

#include <functional>
#include <string>

#include "core/json.hpp"

#define ONNXFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace onnxfuse {

// The JSON that `produce` returns, or the error that it throws. It stays valid until this thread's
// next reply.
const char* reply(const std::function<std::string()>& produce);

}  // namespace onnxfuse

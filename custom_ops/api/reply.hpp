// What the Onnxfuse* entry points share. Each returns UTF-8 JSON, and {"error": "..."} on failure.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#define ONNXFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace onnxfuse {

// `text` as a JSON string, quotes included. A byte that is not valid UTF-8 becomes U+FFFD.
std::string json_string(std::string_view text);

// The JSON that `produce` returns, or the error that it throws. It stays valid until this thread's
// next reply.
const char* reply(const std::function<std::string()>& produce);

}  // namespace onnxfuse

#include "api/reply.hpp"

#include <exception>

namespace onnxfuse {

const char* reply(const std::function<std::string()>& produce) try {
  thread_local std::string json;
  try {
    json = produce();
  } catch (const std::exception& error) {
    json = "{\"error\": " + json_string(error.what()) + "}";
  }
  return json.c_str();
} catch (...) {
  return R"({"error": "an unknown failure, or out of host memory"})";
}

}  // namespace onnxfuse

#include "api/reply.hpp"
#include "core/error.hpp"
#include "core/family.hpp"

namespace onnxfuse {
namespace {

std::string describe_device() try {
  const Device& device = current_device();
  require_code_for(device);
  return join_text(R"("device": {"name": )", json_string(device.name), R"(, "capability": )",
                   device.capability, R"(, "multiprocessors": )", device.multiprocessors,
                   R"(}, "device_error": null)");
} catch (const DeviceError& error) {
  return R"("device": null, "device_error": )" + json_string(error.what());
}

}  // namespace

// The library's version and architectures, and the calling thread's GPU or why it cannot be used.
ONNXFUSE_EXPORT const char* OnnxfuseInfo() {
  return reply([] {
    return join_text(R"({"version": ")" ONNXFUSE_VERSION R"(", "architectures": )",
                     json_list(built_architectures(), json_string), ", ", describe_device(), "}");
  });
}

}  // namespace onnxfuse

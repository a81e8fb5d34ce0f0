#include "api/reply.hpp"
#include "core/device.hpp"
#include "core/error.hpp"

namespace onnxfuse {
namespace {

std::string describe_device() try {
  const Device& device = current_device();
  return join_text(R"("device": {"name": )", json_string(device.name), R"(, "capability": )",
                   device.capability, R"(, "multiprocessors": )", device.multiprocessors,
                   R"(}, "device_error": null)");
} catch (const DeviceError& error) {
  return R"("device": null, "device_error": )" + json_string(error.what());
}

}  // namespace

// The library's version, and the calling thread's GPU or the reason that there is none.
ONNXFUSE_EXPORT const char* OnnxfuseInfo() {
  return reply([] { return R"({"version": ")" ONNXFUSE_VERSION "\", " + describe_device() + "}"; });
}

}  // namespace onnxfuse

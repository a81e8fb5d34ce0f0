#include "core/trace.hpp"

#include "api/reply.hpp"

namespace onnxfuse {
namespace {

const char* start(bool timed) {
  return reply([=] {
    start_trace(timed);
    return "{}";
  });
}

}  // namespace

ONNXFUSE_EXPORT const char* OnnxfuseStartTrace() { return start(false); }
ONNXFUSE_EXPORT const char* OnnxfuseStartTimedTrace() { return start(true); }
ONNXFUSE_EXPORT const char* OnnxfuseStopTrace() { return reply(stop_trace); }

}  // namespace onnxfuse

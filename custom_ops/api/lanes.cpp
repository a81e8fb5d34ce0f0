// What onnxfuse/runtime/ needs to record a lane, and to replay one without Python's lock.
#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include "api/reply.hpp"
#include "core/device.hpp"
#include "core/error.hpp"
#include "core/relocation.hpp"

namespace onnxfuse {
namespace {

thread_local std::optional<Relocation> current;

// One of a lane's tensors. `stage` is pinned memory of the same size.
struct Transfer {
  char *device, *stage;
  size_t bytes;
  char* caller;
};

bool is_pageable(const void* address) {
  cudaPointerAttributes facts;
  check_cuda(cudaPointerGetAttributes(&facts, address), "asking where a tensor lies");
  return facts.type == cudaMemoryTypeUnregistered;
}

void copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying a tensor");
}

// The driver would stage pageable memory too, but for one thread at a time.
void send(const Transfer& input, cudaStream_t stream) {
  if (!is_pageable(input.caller)) return copy(input.device, input.caller, input.bytes, stream);
  // The CPU stages one piece while the GPU fetches the one before it.
  const size_t piece = std::clamp<size_t>(input.bytes / 2 + 1, 256 << 10, 2 << 20);
  for (size_t start = 0; start < input.bytes; start += piece) {
    const size_t bytes = std::min(piece, input.bytes - start);
    std::memcpy(input.stage + start, input.caller + start, bytes);
    copy(input.device + start, input.stage + start, bytes, stream);
  }
}

}  // namespace

// The first `inputs` transfers go to the GPU, and the others come back. Without a graph it only
// copies. The stream is idle on return.
ONNXFUSE_EXPORT const char* OnnxfuseReplay(int device, cudaStream_t stream, cudaGraphExec_t graph,
                                           const Transfer* transfers, int inputs, int count) {
  return reply([=] {
    check_cuda(cudaSetDevice(device), "selecting the session's GPU");
    std::vector<const Transfer*> staged;
    try {
      for (const Transfer& input : std::span(transfers, inputs)) send(input, stream);
      if (graph) check_cuda(cudaGraphLaunch(graph, stream), "launching a graph");
      for (const Transfer& output : std::span(transfers + inputs, transfers + count)) {
        if (!output.bytes) continue;
        const bool pageable = is_pageable(output.caller);
        copy(pageable ? output.stage : output.caller, output.device, output.bytes, stream);
        if (pageable) staged.push_back(&output);
      }
    } catch (...) {
      cudaStreamSynchronize(stream);
      throw;
    }
    check_cuda(cudaStreamSynchronize(stream), "running a graph");
    for (const Transfer* output : staged) std::memcpy(output->caller, output->stage, output->bytes);
    return "{}";
  });
}

// The steps of a Relocation, all on one thread.
ONNXFUSE_EXPORT const char* OnnxfuseStartRelocation(const void* const* bound, int count) {
  return reply([=] {
    relocation = &current.emplace(std::set(bound, bound + count));
    return "{}";
  });
}

ONNXFUSE_EXPORT const char* OnnxfusePlanRelocation() {
  return reply([] { return "{\"bytes\": " + std::to_string(current.value().plan()) + "}"; });
}

ONNXFUSE_EXPORT const char* OnnxfuseRelocate(void* memory) {
  return reply([=] {
    current.value().move_to(memory);
    launch_log = &current->launches;
    return "{}";
  });
}

ONNXFUSE_EXPORT const char* OnnxfuseRepeatRelocated(cudaStream_t stream) {
  return reply([=] {
    for (const ReadyLaunch& launch : current.value().launches) launch.run(stream);
    return "{}";
  });
}

ONNXFUSE_EXPORT const char* OnnxfuseEndRelocation() {
  relocation = nullptr, launch_log = nullptr;
  current.reset();
  return "{}";
}

}  // namespace onnxfuse

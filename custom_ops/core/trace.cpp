#include "core/trace.hpp"

#include <atomic>
#include <cmath>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/delay.hpp"
#include "core/device.hpp"
#include "core/error.hpp"
#include "core/json.hpp"

namespace onnxfuse {
namespace {

// Launches past this many are counted as dropped.
constexpr size_t kMaxLaunches = 100'000;
// Long enough for the host to queue a launch between two events.
constexpr int kHeadStartMicroseconds = 60;

enum class Mode { kOff, kOn, kTimed };

using Event = std::unique_ptr<CUevent_st, decltype([](cudaEvent_t e) { cudaEventDestroy(e); })>;

struct Record {
  Launch launch;
  std::string kernel;
  Event start, end;
};

struct Recording {
  std::vector<Record> records;
  size_t dropped = 0;
};

std::atomic<Mode> mode = Mode::kOff;
std::mutex mutex;
// Never destroyed: its events cannot be freed once CUDA has shut down.
Recording& recording = *new Recording;

Event make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreate(&event), "creating an event");
  return Event(event);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

Recording restart(Mode next) {
  const std::lock_guard lock(mutex);
  mode = next;
  return std::exchange(recording, {});
}

std::string json_of(const Record& record) {
  const auto& [node, op, on_gpu, work, bytes] = record.launch;
  std::string json = join_text(R"({"node": )", json_string(node), R"(, "op": )", json_string(op),
                               R"(, "provider": )", json_string(on_gpu ? "cuda" : "cpu"),
                               R"(, "kernel": )", json_string(record.kernel), R"(, "flops": )",
                               std::llround(work.flops), R"(, "bytes": )", std::llround(bytes));
  if (!work.problem.empty()) json += R"(, "problem": )" + json_string(work.problem);
  if (!work.blocks.empty()) json += R"(, "blocks": )" + json_list(work.blocks, json_string);
  if (record.end) {
    float milliseconds = 0;
    check_cuda(cudaEventSynchronize(record.end.get()), "waiting for a traced kernel");
    check_cuda(cudaEventElapsedTime(&milliseconds, record.start.get(), record.end.get()),
               "timing a traced kernel");
    json += join_text(R"(, "microseconds": )", milliseconds * 1000);
  }
  return json + '}';
}

}  // namespace

bool tracing() { return mode.load(std::memory_order_relaxed) != Mode::kOff; }

void trace(Launch launch, cudaStream_t stream, const std::function<std::string_view()>& run) {
  Record record{std::move(launch)};
  if (mode == Mode::kTimed && record.launch.on_gpu && !is_capturing(stream)) {
    record.start = make_event();
    record.end = make_event();
    delay_stream(stream, kHeadStartMicroseconds);
    check_cuda(cudaEventRecord(record.start.get(), stream), "recording an event");
  }
  record.kernel = run();
  if (record.end) check_cuda(cudaEventRecord(record.end.get(), stream), "recording an event");

  const std::lock_guard lock(mutex);
  if (mode == Mode::kOff) return;
  if (recording.records.size() < kMaxLaunches)
    recording.records.push_back(std::move(record));
  else
    ++recording.dropped;
}

void start_trace(bool timed) { restart(timed ? Mode::kTimed : Mode::kOn); }

std::string stop_trace() {
  const Recording finished = restart(Mode::kOff);
  std::string json = R"({"launches": )" + json_list(finished.records, json_of);
  if (finished.dropped) json += join_text(R"(, "dropped": )", finished.dropped);
  return json + '}';
}

}  // namespace onnxfuse

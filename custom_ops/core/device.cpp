#include "core/device.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/error.hpp"

namespace onnxfuse {
namespace {

struct Limits {
  std::string_view family;
  int capability, shared_bytes_per_block;
};
constexpr Limits kLimits[] = {
    {"sm75", 75, 64 << 10}, {"sm80", 80, 163 << 10}, {"sm86", 86, 99 << 10}};

const Device& held(const Device& actual) {
  const char* setting = std::getenv("ONNXFUSE_FAMILY");
  if (!setting || !*setting) return actual;
  const Limits* limits = std::ranges::find(kLimits, std::string_view(setting), &Limits::family);
  require(limits != std::end(kLimits), "ONNXFUSE_FAMILY is '", setting,
          "'; set it to sm75, sm80 or sm86, or leave it unset");
  if (actual.capability < 80) return actual;  // Turing cannot pass for a later GPU
  static std::mutex mutex;
  static std::map<std::pair<const Device*, const Limits*>, Device> devices;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = devices.try_emplace({&actual, limits}, actual);
  Device& device = entry->second;
  if (is_new) {
    device.actual = &actual, device.held_capability = limits->capability;
    device.shared_bytes_per_block =
        std::min(actual.shared_bytes_per_block, limits->shared_bytes_per_block);
  }
  return device;
}

const Device& actual_device() {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal), "finding the current GPU");
  const std::lock_guard lock(mutex);
  if (const auto found = devices.find(ordinal); found != devices.end()) return found->second;
  cudaDeviceProp facts;
  check_cuda(cudaGetDeviceProperties(&facts, ordinal), "reading the GPU's properties");
  const auto megahertz = [&](cudaDeviceAttr clock) {
    int kilohertz = 0;
    check_cuda(cudaDeviceGetAttribute(&kilohertz, clock, ordinal), "reading the GPU's clocks");
    return kilohertz / 1e3;
  };
  // Memory moves data on both edges of its clock.
  const double bandwidth = 2 * megahertz(cudaDevAttrMemoryClockRate) * facts.memoryBusWidth / 8;
  return devices[ordinal] = {ordinal,
                             facts.name,
                             facts.major * 10 + facts.minor,
                             facts.multiProcessorCount,
                             static_cast<int>(facts.sharedMemPerBlockOptin),
                             facts.l2CacheSize,
                             megahertz(cudaDevAttrClockRate),
                             bandwidth};
}

}  // namespace

const Device& current_device() { return held(actual_device()); }

const Device& current_or_nominal_device() try {
  return current_device();
} catch (const DeviceError&) {
  static const Device nominal{0, "NVIDIA H100", 90, 132, 227 << 10, 50 << 20, 1980, 3.352e6};
  return held(nominal);
}

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a recoverable error is not reported a second time
  throw DeviceError(join_text("CUDA failed while ", action, ": ", cudaGetErrorString(status)));
}

}  // namespace onnxfuse

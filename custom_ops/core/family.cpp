#include "core/family.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace onnxfuse {
namespace {

constexpr int kOldestCapability = 75;
// Code compiled for this or later has the instructions of kernels/device/launch.cuh.
constexpr int kDependentLaunchCapability = 90;

// From CMakeLists.txt, as capabilities.
constexpr std::initializer_list<int> kMachineCode = {ONNXFUSE_MACHINE_CODE}, kPtx = {ONNXFUSE_PTX};

// The capability of the newest code in this build that the device runs, or 0.
int code_for(const Device& device) {
  const int own = device.capability;
  int newest = 0;
  // Machine code also runs on the later GPUs of its own generation.
  for (const int code : kMachineCode)
    if (code <= own && code / 10 == own / 10) newest = std::max(newest, code);
  // Turing's PTX serves only ONNXFUSE_FAMILY.
  for (const int code : kPtx)
    if (code > kOldestCapability && code <= own) newest = std::max(newest, code);
  return newest;
}

}  // namespace

const char* name_of(Family family) {
  constexpr const char* kNames[] = {"sm75", "sm80", "sm90"};
  return kNames[int(family)];
}

Abilities abilities_of(Family family) {
  using enum Ability;
  constexpr Abilities kOfFamily[] = {
      {kHalfMma},
      {kHalfMma, kAsyncCopy, kMma},
      {kHalfMma, kAsyncCopy, kMma, kDependentLaunch, kClusters, kTma, kWgmma, kRegisterTrading}};
  return kOfFamily[int(family)];
}

Family family_of(const Device& device) {
  const int planned = device.planned_capability();
  return planned < 80 ? Family::kSm75 : planned == 90 ? Family::kSm90 : Family::kSm80;
}

Abilities abilities_of(const Device& device) {
  Abilities abilities = abilities_of(family_of(device));
  abilities.add(
      Ability::kDependentLaunch,
      std::min(device.planned_capability(), code_for(device)) >= kDependentLaunchCapability);
  return abilities;
}

std::vector<std::string> built_architectures() {
  std::vector<std::string> names;
  for (const int capability : kMachineCode) names.push_back(join_text("sm_", capability));
  for (const int capability : kPtx) names.push_back(join_text("compute_", capability));
  return names;
}

void require_code_for(const Device& device) {
  const int own = device.capability;
  // Turing's schedules suit only Turing's code.
  if (device.actual && family_of(device) == Family::kSm75 && !std::ranges::count(kPtx, 75))
    throw DeviceError(
        "ONNXFUSE_FAMILY=sm75 runs the PTX for compute_75, which this build of onnxfuse lacks. "
        "Build it again with ONNXFUSE_ARCHITECTURES unset, or with 75 in it.");
  if (code_for(device)) return;
  const std::string subject =
      join_text(device.name, " has compute capability ", own / 10, ".", own % 10);
  if (own < kOldestCapability)
    throw DeviceError(subject +
                      ", but the kernels need 7.5 (Turing) or later. Load the model without the "
                      "onnxfuse library to run it on this GPU.");
  std::string held;
  for (const std::string& name : built_architectures()) held += (held.empty() ? "" : ", ") + name;
  throw DeviceError(join_text(subject, ", but this build of onnxfuse holds kernels for ",
                              held.empty() ? "no GPU" : held + " only",
                              ". Build it again with ONNXFUSE_ARCHITECTURES=", own,
                              ", or with that variable unset."));
}

}  // namespace onnxfuse

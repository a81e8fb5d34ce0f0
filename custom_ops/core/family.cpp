#include "core/family.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace onnxfuse {
namespace {

constexpr int kOldestCapability = 80;

// From CMakeLists.txt, as capabilities.
constexpr std::initializer_list<int> kMachineCode = {ONNXFUSE_MACHINE_CODE}, kPtx = {ONNXFUSE_PTX};

}  // namespace

const char* name_of(Family family) {
  constexpr const char* kNames[] = {"sm80", "sm90"};
  return kNames[int(family)];
}

Abilities abilities_of(Family family) {
  using enum Ability;
  constexpr Abilities kOfFamily[] = {
      {kAsyncCopy, kMma},
      {kAsyncCopy, kMma, kDependentLaunch, kClusters, kTma, kWgmma, kRegisterTrading}};
  return kOfFamily[int(family)];
}

// Later GPUs run code that was compiled for Ampere.
Family family_of(const Device& device) {
  return device.planned_capability() == 90 ? Family::kSm90 : Family::kSm80;
}

std::vector<std::string> built_architectures() {
  std::vector<std::string> names;
  for (const int capability : kMachineCode) names.push_back(join_text("sm_", capability));
  for (const int capability : kPtx) names.push_back(join_text("compute_", capability));
  return names;
}

void require_code_for(const Device& device) {
  const int own = device.capability;
  // Machine code also runs on the later GPUs of its own generation.
  if (std::ranges::any_of(kMachineCode,
                          [&](int code) { return code <= own && code / 10 == own / 10; }) ||
      std::ranges::any_of(kPtx, [&](int code) { return code <= own; }))
    return;
  const std::string subject =
      join_text(device.name, " has compute capability ", own / 10, ".", own % 10);
  if (own < kOldestCapability)
    throw DeviceError(subject +
                      ", but the kernels need 8.0 (Ampere) or later. Load the model without the "
                      "onnxfuse library to run it on this GPU.");
  std::string held;
  for (const std::string& name : built_architectures()) held += (held.empty() ? "" : ", ") + name;
  throw DeviceError(join_text(subject, ", but this build of onnxfuse holds kernels for ",
                              held.empty() ? "no GPU" : held + " only",
                              ". Build it again with ONNXFUSE_ARCHITECTURES=", own,
                              ", or with that variable unset."));
}

}  // namespace onnxfuse

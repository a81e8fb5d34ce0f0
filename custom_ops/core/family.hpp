// What a GPU can do for a kernel, and which GPUs this build holds code for.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/device.hpp"
#include "core/flags.hpp"

namespace onnxfuse {

enum class Ability {
  kAsyncCopy,        // cp.async
  kMma,              // mma.sync in fp16, bf16 and TF32
  kDependentLaunch,  // a kernel starts while the one ahead still runs
  kClusters,
  kTma,
  kWgmma,
  kRegisterTrading,  // between warpgroups
};
using Abilities = Flags<Ability>;

// Indexed by Ability.
inline constexpr std::string_view kAbilityNames[] = {
    "async_copy", "mma", "dependent_launch", "clusters", "tma", "wgmma", "register_trading"};

// GPUs that run the same kernels.
enum class Family { kSm80, kSm90 };

const char* name_of(Family family);
Abilities abilities_of(Family family);

// The family whose kernels the device runs.
Family family_of(const Device& device);

// The machine code in this build, as "sm_90", and the PTX that later GPUs compile, as "compute_80".
std::vector<std::string> built_architectures();
// Throws DeviceError, with the remedy, unless one of those runs on the device.
void require_code_for(const Device& device);

}  // namespace onnxfuse

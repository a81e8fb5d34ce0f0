// What a GPU can do for a kernel, and which GPUs this build holds code for.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/device.hpp"
#include "core/flags.hpp"

namespace onnxfuse {

enum class DataType;

enum class Ability {
  kAsyncCopy,        // cp.async
  kMma,              // mma.sync in fp16, bf16 and TF32
  kDependentLaunch,  // a kernel starts while the one ahead still runs
  kClusters,
  kTma,
  kWgmma,
  kRegisterTrading,  // between warpgroups
  kHalfMma,          // mma.sync in fp16 and int8
};
using Abilities = Flags<Ability>;

// Indexed by Ability.
inline constexpr std::string_view kAbilityNames[] = {
    "async_copy", "mma",   "dependent_launch", "clusters",
    "tma",        "wgmma", "register_trading", "half_mma"};

// What a kernel needs to use mma() of kernels/device/mma.cuh on the type.
Ability mma_for(DataType type);

// GPUs that run the same kernels. Blackwell runs Ampere's.
enum class Family { kSm75, kSm80, kSm90 };
inline constexpr Family kFamilies[] = {Family::kSm75, Family::kSm80, Family::kSm90};

const char* name_of(Family family);
Abilities abilities_of(Family family);

// The family whose kernels the device runs.
Family family_of(const Device& device);
// Its family's, and on Blackwell dependent launch, if the code that it loads waits for its inputs.
Abilities abilities_of(const Device& device);

// The machine code in this build, as "sm_90", and the PTX that later GPUs compile, as "compute_80".
std::vector<std::string> built_architectures();
// Throws DeviceError, with the remedy, unless one of those runs on the device.
void require_code_for(const Device& device);
// Throws DeviceError, with the remedy, unless the device runs tensors of the type.
void require_type_on(const Device& device, DataType type);

}  // namespace onnxfuse

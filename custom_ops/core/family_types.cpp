// The part of family.hpp that is about element types.
#include "core/data_type.hpp"
#include "core/error.hpp"
#include "core/family.hpp"

namespace onnxfuse {

Ability mma_for(DataType type) {
  return type == DataType::kFloat16 || type == DataType::kInt8 ? Ability::kHalfMma : Ability::kMma;
}

void require_type_on(const Device& device, DataType type) {
  if (type != DataType::kBFloat16 || family_of(device) != Family::kSm75) return;
  throw DeviceError(join_text("bfloat16 needs compute capability 8.0 (Ampere) or later, and ",
                              device.name,
                              device.actual ? " is held to 7.5 by ONNXFUSE_FAMILY" : " has 7.5",
                              ". Optimize the float32 model again with --precision fp16."));
}

}  // namespace onnxfuse

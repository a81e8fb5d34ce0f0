// The element types of activations and weights.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/portable.hpp"

namespace onnxfuse {

enum class DataType { kFloat32, kFloat16, kBFloat16 };

ONNXFUSE_PORTABLE constexpr int size_of(DataType type) {
  return type == DataType::kFloat32 ? 4 : 2;
}

constexpr const char* name_of(DataType type) {
  return type == DataType::kFloat32 ? "f32" : type == DataType::kFloat16 ? "f16" : "bf16";
}

// What tensor cores make of the type.
constexpr const char* tensor_core_name_of(DataType type) {
  return type == DataType::kFloat32 ? "tf32" : name_of(type);
}

template <class T>
constexpr DataType kDataTypeOf = std::is_same_v<T, float>    ? DataType::kFloat32
                                 : std::is_same_v<T, __half> ? DataType::kFloat16
                                                             : DataType::kBFloat16;

// Calls `function` with a value of the C++ type that `type` names.
template <class Function> decltype(auto) with_type(DataType type, Function&& function) {
  if (type == DataType::kFloat32) return function(float{});
  if (type == DataType::kFloat16) return function(__half{});
  return function(__nv_bfloat16{});
}

}  // namespace onnxfuse

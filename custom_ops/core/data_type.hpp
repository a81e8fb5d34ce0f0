// The element types of activations and weights. Nothing about a type has a default, so one that a
// table lacks does not compile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <type_traits>

#include "core/portable.hpp"

namespace onnxfuse {

enum class DataType { kFloat32, kFloat16, kBFloat16 };

inline constexpr DataType kDataTypes[] = {DataType::kFloat32, DataType::kFloat16,
                                          DataType::kBFloat16};

// `Sum` is what products are added up in, and `kLowestWord` is 32 bits of minus infinity. A type
// that comes two to a register also has `Pair`, and that pair's name in PTX.
template <class T> struct Traits;

template <> struct Traits<float> {
  static constexpr DataType kType = DataType::kFloat32;
  static constexpr char kName[] = "f32", kTensorCoreName[] = "tf32";
  static constexpr int kOnnxType = 1;
  static constexpr uint32_t kLowestWord = 0xff800000;
  using Sum = float;
};

template <> struct Traits<__half> {
  static constexpr DataType kType = DataType::kFloat16;
  static constexpr char kName[] = "f16", kTensorCoreName[] = "f16", kPairName[] = "f16x2";
  static constexpr int kOnnxType = 10;
  static constexpr uint32_t kLowestWord = 0xfc00fc00;
  using Sum = float;
  using Pair = __half2;
};

template <> struct Traits<__nv_bfloat16> {
  static constexpr DataType kType = DataType::kBFloat16;
  static constexpr char kName[] = "bf16", kTensorCoreName[] = "bf16", kPairName[] = "bf16x2";
  static constexpr int kOnnxType = 16;
  static constexpr uint32_t kLowestWord = 0xff80ff80;
  using Sum = float;
  using Pair = __nv_bfloat162;
};

template <class T> constexpr DataType kDataTypeOf = Traits<T>::kType;
template <class T> using SumOf = typename Traits<T>::Sum;

// Calls `function` with a value of the C++ type that `type` names.
template <class Function> decltype(auto) with_type(DataType type, Function&& function) {
  switch (type) {
    case DataType::kFloat32:
      return function(float{});
    case DataType::kFloat16:
      return function(__half{});
    case DataType::kBFloat16:
      return function(__nv_bfloat16{});
  }
  __builtin_unreachable();
}

inline int size_of(DataType type) {
  return with_type(type, [](auto value) { return int(sizeof value); });
}

inline const char* name_of(DataType type) {
  return with_type(type, []<class T>(T) { return Traits<T>::kName; });
}

// What tensor cores make of the type.
inline const char* tensor_core_name_of(DataType type) {
  return with_type(type, []<class T>(T) { return Traits<T>::kTensorCoreName; });
}

inline int onnx_type_of(DataType type) {
  return with_type(type, []<class T>(T) { return Traits<T>::kOnnxType; });
}

}  // namespace onnxfuse

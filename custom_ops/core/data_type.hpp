// The element types of activations and weights. Nothing about a type has a default, so one that a
// table lacks does not compile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "core/portable.hpp"

namespace onnxfuse {

enum class DataType { kFloat32, kFloat16, kBFloat16, kUInt8, kInt8, kInt32 };

inline constexpr DataType kFloatTypes[] = {DataType::kFloat32, DataType::kFloat16,
                                           DataType::kBFloat16};
inline constexpr int kDataTypeCount = int(DataType::kInt32) + 1;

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

// An 8-bit convolution has unsigned activations and signed weights, and goes by its weights' type.
// Its sums are unsigned only so that they may wrap on the way.
template <> struct Traits<int8_t> {
  static constexpr DataType kType = DataType::kInt8;
  static constexpr char kName[] = "i8", kTensorCoreName[] = "i8";
  static constexpr int kOnnxType = 3;
  using Sum = uint32_t;
};

template <> struct Traits<uint8_t> {
  static constexpr DataType kType = DataType::kUInt8;
  static constexpr char kName[] = "u8", kTensorCoreName[] = "u8";
  static constexpr int kOnnxType = 2;
};

template <> struct Traits<int32_t> {
  static constexpr DataType kType = DataType::kInt32;
  static constexpr char kName[] = "i32", kTensorCoreName[] = "i32";
  static constexpr int kOnnxType = 6;
};

template <class T> constexpr DataType kDataTypeOf = Traits<T>::kType;
template <class T> using SumOf = typename Traits<T>::Sum;

// Calls `function` with a value of the C++ type that one of the kFloatTypes names.
template <class Function> decltype(auto) with_type(DataType type, Function&& function) {
  if (type == DataType::kFloat32) return function(float{});
  if (type == DataType::kFloat16) return function(__half{});
  if (type == DataType::kBFloat16) return function(__nv_bfloat16{});
  std::abort();
}

// The same for those or `Other`.
template <class Other, class Function>
decltype(auto) with_type_or(DataType type, Function&& function) {
  return type == kDataTypeOf<Other> ? function(Other{}) : with_type(type, function);
}

template <class Function> decltype(auto) with_any_type(DataType type, Function&& function) {
  if (type == DataType::kInt8) return function(int8_t{});
  if (type == DataType::kInt32) return function(int32_t{});
  return with_type_or<uint8_t>(type, function);
}

inline int size_of(DataType type) {
  return with_any_type(type, [](auto value) { return int(sizeof value); });
}

inline const char* name_of(DataType type) {
  return with_any_type(type, []<class T>(T) { return Traits<T>::kName; });
}

// What tensor cores make of the type.
inline const char* tensor_core_name_of(DataType type) {
  return with_any_type(type, []<class T>(T) { return Traits<T>::kTensorCoreName; });
}

inline int onnx_type_of(DataType type) {
  return with_any_type(type, []<class T>(T) { return Traits<T>::kOnnxType; });
}

}  // namespace onnxfuse

// Compiles only if abi.hpp agrees with ONNX Runtime's header. test_abi.py writes declarations.inc.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "abi.hpp"

using namespace onnxfuse::ort;

// A type as abi.hpp spells it, with int for an enumeration.
template <class T> struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
};
template <class T> using PlainOf = typename Plain<T>::Type;
template <class T>
  requires std::is_enum_v<T>
struct Plain<T*> {
  using Type = PlainOf<T>*;
};
template <class Result, class... Parameters, bool kNoexcept>
struct Plain<Result (*)(Parameters...) noexcept(kNoexcept)> {
  using Type = PlainOf<Result> (*)(PlainOf<Parameters>...);
};

#define CHECK_ENTRY(name)                                                                  \
  static_assert(name.kOffset == offsetof(OrtApi, name), "slot of " #name);                 \
  static_assert(std::is_same_v<decltype(name)::Function, PlainOf<decltype(OrtApi::name)>>, \
                "signature of " #name);

#define CHECK_FIELD(Struct, name)                                                             \
  static_assert(offsetof(Struct, name) == offsetof(Ort##Struct, name), "offset of " #name);   \
  static_assert(std::is_same_v<decltype(Struct::name), PlainOf<decltype(Ort##Struct::name)>>, \
                "type of " #name);

#define CHECK_VALUE(ours, official) static_assert(int(ours) == int(official), #ours);

#include "declarations.inc"

CHECK_FIELD(ApiBase, GetApi)
CHECK_FIELD(ApiBase, GetVersionString)
CHECK_FIELD(CustomOp, version)
static_assert(sizeof(CustomOp) == sizeof(OrtCustomOp));
static_assert(kApiVersion <= ORT_API_VERSION);

CHECK_VALUE(kFail, ORT_FAIL)
CHECK_VALUE(kInvalidArgument, ORT_INVALID_ARGUMENT)
CHECK_VALUE(kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
CHECK_VALUE(kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32)
CHECK_VALUE(kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64)
CHECK_VALUE(kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16)
CHECK_VALUE(kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16)
CHECK_VALUE(kRequired, INPUT_OUTPUT_REQUIRED)
CHECK_VALUE(kOptional, INPUT_OUTPUT_OPTIONAL)
CHECK_VALUE(kVariadic, INPUT_OUTPUT_VARIADIC)
CHECK_VALUE(kHostInput, OrtMemTypeCPUInput)
CHECK_VALUE(kProviderMemory, OrtMemTypeDefault)
CHECK_VALUE(kWarning, ORT_LOGGING_LEVEL_WARNING)

// Only a CUDA build of ONNX Runtime comes with this header.
#if __has_include(<core/providers/cuda/cuda_resource.h>)
#include <core/providers/cuda/cuda_resource.h>
CHECK_VALUE(kCudaResourceVersion, ORT_CUDA_RESOURCE_VERSION)
CHECK_VALUE(kDeferredCpuAllocator, deferred_cpu_allocator_t)
CHECK_VALUE(kUseTf32, use_tf32_t)
#endif

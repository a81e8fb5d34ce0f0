// The slice of ONNX Runtime's C interface that the library calls.
//
// That interface is an append-only table of function pointers, so each entry is declared here by
// its slot. tests/native/test_abi.py checks this file against ONNX Runtime's own header.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtLogger;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtValue;

namespace onnxfuse::ort {

// The oldest version with GetTensorElementTypeAndShapeDataReference.
inline constexpr uint32_t kApiVersion = 24;
// The oldest with KernelInfoGetAttributeArray_string, which reads the tuning records.
inline constexpr int kTextListsVersion = 25;

// The C interface's enumerations are all passed as int.
enum ErrorCode { kFail = 1, kInvalidArgument = 2 };
enum ElementType { kFloat = 1, kInt32 = 6, kInt64 = 7, kFloat16 = 10, kBFloat16 = 16 };
enum Presence { kRequired = 0, kOptional = 1, kVariadic = 2 };
enum MemoryType { kHostInput = -2, kProviderMemory = 0 };
enum LogLevel { kWarning = 2 };

// What the CUDA provider's stream tells KernelContext_GetResource. A flag comes in the pointer's
// bits.
inline constexpr int kCudaResourceVersion = 3;
enum CudaResource { kDeferredCpuAllocator = 10003, kUseTf32 = 10011 };

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* (*CreateKernel)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*);
  const char* (*GetName)(const OrtCustomOp*);
  const char* (*GetExecutionProviderType)(const OrtCustomOp*);
  int (*GetInputType)(const OrtCustomOp*, size_t);
  size_t (*GetInputTypeCount)(const OrtCustomOp*);
  int (*GetOutputType)(const OrtCustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const OrtCustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetOutputCharacteristic)(const OrtCustomOp*, size_t);
  int (*GetInputMemoryType)(const OrtCustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const OrtCustomOp*);
  int (*GetVariadicInputHomogeneity)(const OrtCustomOp*);
  int (*GetVariadicOutputMinArity)(const OrtCustomOp*);
  int (*GetVariadicOutputHomogeneity)(const OrtCustomOp*);
  OrtStatus* (*CreateKernelV2)(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const OrtCustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const OrtCustomOp*);
  int (*GetEndVersion)(const OrtCustomOp*);
  size_t (*GetMayInplace)(int**, int**);
  void (*ReleaseMayInplace)(int*, int*);
  size_t (*GetAliasMap)(int**, int**);
  void (*ReleaseAliasMap)(int*, int*);
};

// Set by RegisterCustomOps, before any entry is called.
inline std::atomic<const OrtApi*> api;
inline std::atomic<bool> reads_text_lists;

template <size_t kSlot, class Signature> struct Entry;

template <size_t kSlot, class Result, class... Parameters>
struct Entry<kSlot, Result(Parameters...)> {
  using Function = Result (*)(Parameters...);
  static constexpr size_t kOffset = kSlot * sizeof(Function);

  Result operator()(Parameters... arguments) const {
    return reinterpret_cast<const Function*>(api.load())[kSlot](arguments...);
  }
};

using Status = OrtStatus*;
using Info = const OrtKernelInfo*;
using Context = const OrtKernelContext*;

// clang-format off
inline constexpr Entry<0, Status(int, const char*)> CreateStatus;
inline constexpr Entry<2, const char*(const OrtStatus*)> GetErrorMessage;
inline constexpr Entry<26, Status(const char*, OrtCustomOpDomain**)> CreateCustomOpDomain;
inline constexpr Entry<27, Status(OrtCustomOpDomain*, const OrtCustomOp*)> CustomOpDomain_Add;
inline constexpr Entry<28, Status(OrtSessionOptions*, OrtCustomOpDomain*)> AddCustomOpDomain;
inline constexpr Entry<51, Status(OrtValue*, void**)> GetTensorMutableData;
inline constexpr Entry<72, Status(const OrtMemoryInfo*, int*)> MemoryInfoGetId;
inline constexpr Entry<76, Status(OrtAllocator*, void*)> AllocatorFree;
inline constexpr Entry<77, Status(const OrtAllocator*, const OrtMemoryInfo**)> AllocatorGetInfo;
inline constexpr Entry<78, Status(OrtAllocator**)> GetAllocatorWithDefaultOptions;
inline constexpr Entry<85, Status(Info, const char*, float*)> KernelInfoGetAttribute_float;
inline constexpr Entry<86, Status(Info, const char*, int64_t*)> KernelInfoGetAttribute_int64;
inline constexpr Entry<87, Status(Info, const char*, char*, size_t*)> KernelInfoGetAttribute_string;
inline constexpr Entry<90, Status(Context, size_t, const OrtValue**)> KernelContext_GetInput;
inline constexpr Entry<91, Status(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)> KernelContext_GetOutput;
inline constexpr Entry<93, void(Status)> ReleaseStatus;
inline constexpr Entry<132, void(OrtAllocator*)> ReleaseAllocator;
inline constexpr Entry<162, Status(Info, const char*, float*, size_t*)> KernelInfoGetAttributeArray_float;
inline constexpr Entry<163, Status(Info, const char*, int64_t*, size_t*)> KernelInfoGetAttributeArray_int64;
inline constexpr Entry<193, Status(Context, void**)> KernelContext_GetGPUComputeStream;
inline constexpr Entry<230, Status(Info, size_t*)> KernelInfo_GetInputCount;
inline constexpr Entry<231, Status(Info, size_t*)> KernelInfo_GetOutputCount;
inline constexpr Entry<244, Status(Info, char*, size_t*)> KernelInfo_GetNodeName;
inline constexpr Entry<246, Status(Context, const OrtLogger**)> KernelContext_GetLogger;
inline constexpr Entry<247, Status(const OrtLogger*, int, const char*, const char*, int, const char*)> Logger_LogMessage;
inline constexpr Entry<249, Status(Info, size_t, int*, const OrtValue**)> KernelInfoGetConstantInput_tensor;
inline constexpr Entry<265, Status(Context, int, int, void**)> KernelContext_GetResource;
inline constexpr Entry<277, Status(Context, const OrtMemoryInfo*, size_t, void**)> KernelContext_GetScratchBuffer;
inline constexpr Entry<278, Status(Info, int, OrtAllocator**)> KernelInfoGetAllocator;
inline constexpr Entry<378, Status(const OrtValue*, const void**)> GetTensorData;
inline constexpr Entry<414, Status(const OrtValue*, int*, const int64_t**, size_t*)> GetTensorElementTypeAndShapeDataReference;
inline constexpr Entry<417, Status(Info, const char*, OrtAllocator*, char***, size_t*)> KernelInfoGetAttributeArray_string;
// clang-format on

}  // namespace onnxfuse::ort

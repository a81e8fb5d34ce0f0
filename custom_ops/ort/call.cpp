#include "ort/call.hpp"

#include <algorithm>
#include <atomic>

#include "core/error.hpp"
#include "core/family.hpp"
#include "core/relocation.hpp"
#include "ort/status.hpp"

namespace onnxfuse::ort {
namespace {

// A thread that is new to CUDA starts on GPU 0. Like ONNX Runtime, this leaves the choice in place.
void select_device(int ordinal) {
  int current = 0;
  check_cuda(cudaGetDevice(&current), "finding the current GPU");
  if (current != ordinal) check_cuda(cudaSetDevice(ordinal), "selecting the session's GPU");
}

void warn_once_about_cpu(const OrtKernelContext* context) {
  static std::atomic_flag warned;
  if (warned.test() || warned.test_and_set()) return;
  const OrtLogger* logger = nullptr;
  check(KernelContext_GetLogger(context, &logger));
  check(Logger_LogMessage(logger, kWarning,
                          "onnxfuse is running its CPU kernels, which are slow. Use the CUDA "
                          "provider, or on a CPU load the model without the onnxfuse library.",
                          "onnxfuse", 0, ""));
}

int64_t element_bytes(const Tensor& tensor) {
  return tensor.element_type == kInt64 ? 8 : size_of(tensor.type());
}

}  // namespace

Placement::Placement(const OrtKernelInfo* info, const OpSpec& op, bool on_gpu)
    : node(Node(info, op).name()), spec(op), input_count(Node(info, op).input_count()) {
  OrtAllocator* provider_allocator = nullptr;
  check(KernelInfoGetAllocator(info, kProviderMemory, &provider_allocator));
  allocator.reset(provider_allocator);
  check(AllocatorGetInfo(provider_allocator, &memory));
  int ordinal = 0;
  check(MemoryInfoGetId(memory, &ordinal));
  if (!on_gpu) return;
  select_device(ordinal);
  device = &current_device();
  require_code_for(*device);
}

DataType Tensor::type() const {
  for (int i = 0; i < kDataTypeCount; ++i)
    if (element_type == onnx_type_of(DataType(i))) return DataType(i);
  throw InvalidArgument(
      join_text(name, " has ONNX element type ", element_type, ", which no op of onnxfuse takes"));
}

void Tensor::require_type(DataType expected) const {
  require(type() == expected, name, " is ", name_of(type()), ", but must be ", name_of(expected));
}

void Tensor::require_rank(int lowest, int highest) const {
  if (shape.rank() >= lowest && shape.rank() <= highest) return;
  throw InvalidArgument(join_text(name, " has shape ", shape, ", but its rank must be ", lowest,
                                  lowest == highest ? "" : join_text(" to ", highest)));
}

void FreeScratch::operator()(void*) const {
  if (OrtStatus* status = AllocatorFree(allocator, memory)) ReleaseStatus(status);
}

Call::Call(const Placement& placement, OrtKernelContext* context)
    : placement_(placement), context_(context) {
  if (relocation) relocation->start_node();
  if (!device()) {
    warn_once_about_cpu(context);
    return;
  }
  select_device(device()->ordinal);
  void* stream = nullptr;
  check(KernelContext_GetGPUComputeStream(context, &stream));
  stream_ = static_cast<cudaStream_t>(stream);
}

bool Call::allows_tf32() const {
  const auto is_null = [&](CudaResource id) {
    void* resource = nullptr;
    if (OrtStatus* status =
            KernelContext_GetResource(context_, kCudaResourceVersion, id, &resource))
      ReleaseStatus(status);
    return !resource;
  };
  // A provider that shows no resources gives null for each, even for the allocator that is always
  // there.
  return !device() || !is_null(kUseTf32) || is_null(kDeferredCpuAllocator);
}

bool Call::has_input(int index) const {
  const OrtValue* value = nullptr;
  if (index >= 0) check(KernelContext_GetInput(context_, index, &value));
  return value;
}

void Call::require_no_refused_input() const {
  const std::vector<Parameter>& inputs = placement_.spec.inputs;
  for (size_t i = 0; i < placement_.input_count && i < inputs.size(); ++i)
    require(!inputs[i].refused || !has_input(int(i)), "input ", i, " is set, but this op has none");
}

Tensor Call::input(int index, std::string_view name) {
  const Tensor tensor = optional_input(index, name);
  require(tensor.present, "input ", index, " (", name, ") is missing");
  return tensor;
}

Tensor Call::optional_input(int index, std::string_view name) {
  if (link && index == 0 && link->x) return link->x;
  Tensor tensor = peek(index, name);
  if (relocation) tensor.data = relocation->input(tensor.data);
  if (tensor) bytes_ += tensor.shape.elements() * element_bytes(tensor);
  return tensor;
}

Tensor Call::peek(int index, std::string_view name) const {
  const OrtValue* value = nullptr;
  if (index >= 0) check(KernelContext_GetInput(context_, index, &value));
  Tensor tensor{name, value != nullptr};
  if (!value) return tensor;
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  check(GetTensorElementTypeAndShapeDataReference(value, &tensor.element_type, &sizes, &rank));
  require(rank <= kMaxRank, name, " has rank ", rank, ", but the limit is ", kMaxRank);
  tensor.shape = Shape({sizes, rank});
  check(GetTensorData(value, &tensor.data));
  return tensor;
}

void* Call::output(size_t index, const Shape& shape, DataType type) {
  if (!link) return node_output(index, shape, type);
  const bool is_gate = index > 0;
  void* data = is_gate ? nullptr : node_output(link->slot, shape, type);
  link->has_output |= bool(data);
  if (!data) data = link->held.emplace_back(scratch(shape.elements() * size_of(type))).get();
  (is_gate ? link->gate : link->y) =
      Tensor{is_gate ? "input_gate" : "X", true, onnx_type_of(type), shape, data};
  return data;
}

void* Call::node_output(size_t index, const Shape& shape, DataType type) {
  const int64_t bytes = shape.elements() * size_of(type);
  void* data = open_output(index, shape);
  if (data) bytes_ += bytes;
  return relocation ? relocation->output(data, bytes) : data;
}

void* Call::open_output(size_t index, const Shape& shape) {
  OrtValue* value = nullptr;
  check(KernelContext_GetOutput(context_, index, shape.data(), shape.rank(), &value));
  void* data = nullptr;
  if (value) check(GetTensorMutableData(value, &data));
  if (claims) claims->push_back({index, shape, 0, data});
  return data;
}

Scratch Call::scratch(size_t bytes) {
  if (bytes == 0) return {};
  void* memory = nullptr;
  check(KernelContext_GetScratchBuffer(context_, placement_.memory, bytes, &memory));
  if (!memory) throw DeviceError(join_text("out of memory for ", bytes, " bytes of scratch"));
  if (claims) claims->push_back({{}, {}, bytes, memory});
  Scratch scratch(memory, {placement_.allocator.get(), memory});
  if (!relocation) return scratch;
  void* moved = relocation->scratch(memory, bytes);
  return Scratch(moved, {placement_.allocator.get(), scratch.release()});
}

void Call::finish() {
  if (!launched_) launch([] { return "empty"; }, [] { return Work{}; });
}

ConstantInputs::ConstantInputs(const Node& node, std::initializer_list<std::string_view> inputs) {
  for (const std::string_view name : inputs) {
    const int input = node.position_of(name);
    if (input >= 0 && input < int(node.input_count()) && !node.is_constant(input))
      others_.push_back(input);
  }
}

bool ConstantInputs::hold(Call& call) const {
  return std::ranges::none_of(others_, [&](int input) { return call.has_input(input); });
}

}  // namespace onnxfuse::ort

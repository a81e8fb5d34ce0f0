// The library's entry point for ONNX Runtime: the table of ops, and the callbacks behind each.
#include <cstdio>
#include <deque>
#include <vector>

#include "core/error.hpp"
#include "core/json.hpp"
#include "ort/epilogue.hpp"
#include "ort/operator.hpp"
#include "ort/status.hpp"

namespace onnxfuse::ort {
namespace {

constexpr const char* kDomain = "ai.onnxfuse";
constexpr int64_t kRevision = 2;

struct Parameter {
  ElementType type;
  Presence presence = kRequired;
  bool on_host = false;  // the adapter reads its values
};

struct Signature {
  const char* name;
  std::unique_ptr<Operator> (*make)(const Node&);
  std::vector<Parameter> inputs, outputs;
  int destination = -1;  // the input whose memory the output takes over
};

// ONNX Runtime infers a node's output type from the first signature that its inputs match.
std::vector<Signature> signatures(ElementType type) {
  const Parameter tensor{type}, optional{type, kOptional}, several{type, kVariadic};
  const Parameter vector{kFloat, kOptional};
  const auto epilogue = [&](Parameter x, Parameter w) {
    return std::vector{x, w, vector, optional, vector, vector, vector, vector};
  };
  auto pointwise = epilogue(tensor, vector);
  pointwise.insert(pointwise.end(), {vector, vector, optional, optional});
  std::vector<Signature> all = {
      {"FusedGemm", make_fused_gemm, epilogue(tensor, tensor), {tensor}},
      {"MobileConv",
       make_mobile_conv,
       {tensor, tensor, vector, optional, vector, optional, vector, optional, vector},
       {tensor, optional}},
      {"Pointwise", make_pointwise, pointwise, {tensor}, kDestination},
      {"LayerNorm", make_layer_norm, {tensor, {kFloat}, vector}, {tensor}},
      {"Pool", make_pool, {tensor, optional}, {tensor}, 1},
      {"GlobalPool", make_global_pool, {tensor}, {tensor}},
      {"ChannelConcat", make_channel_concat, {several}, {tensor}},
      {"ChannelGather", make_channel_gather, {tensor, {kInt32}}, {tensor}},
      {"ChannelInsert", make_channel_insert, {tensor, optional}, {tensor}, 1},
      {"ChannelSplit", make_channel_split, {tensor}, {several}},
      {"SpatialResize", make_spatial_resize, {tensor, {kInt64, kOptional, true}}, {tensor}},
  };
  const auto add_convolutions = [&](Parameter x) {
    auto inputs = epilogue(x, tensor);
    inputs.insert(inputs.end(), {vector, vector, optional, optional, optional, optional});
    all.push_back({"FusedConv", make_fused_conv, inputs, {tensor}, kDestination});
    all.push_back(
        {"FusedConvTranspose", make_fused_conv_transpose, inputs, {tensor}, kDestination});
  };
  add_convolutions(tensor);
  if (type != kFloat) add_convolutions({kFloat});
  return all;
}

// One signature on one provider. ONNX Runtime sees only the CustomOp at its start.
struct Registration : CustomOp {
  Registration(Signature signature, bool on_gpu);

  const OrtCustomOp* handle() const {
    return reinterpret_cast<const OrtCustomOp*>(static_cast<const CustomOp*>(this));
  }

  Signature signature;
  bool on_gpu;
};

const Registration& registration(const OrtCustomOp* op) {
  return *static_cast<const Registration*>(reinterpret_cast<const CustomOp*>(op));
}

const Signature& signature_of(const OrtCustomOp* op) { return registration(op).signature; }

struct Kernel {
  Placement placement;
  std::unique_ptr<Operator> adapter;
};

// The exception being handled as a status that names the node.
OrtStatus* node_failure(const char* op, const std::string& node, const char* remedy) noexcept try {
  const std::string subject = join_text("onnxfuse: ", op, " node ", json_string(node), ": ");
  try {
    throw;
  } catch (const InvalidArgument& error) {
    return CreateStatus(kInvalidArgument, join_text(subject, error.what(), ". ", remedy).c_str());
  } catch (const std::exception& error) {
    return CreateStatus(kFail, (subject + error.what()).c_str());
  }
} catch (...) {
  return CreateStatus(kFail, "onnxfuse: out of host memory");
}

OrtStatus* create_kernel(const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info,
                         void** kernel) {
  const Signature& signature = signature_of(op);
  std::string name;
  try {
    const Node node(info);
    name = node.name();
    const auto revision = node.integer("revision");
    require(revision.has_value(), "attribute revision is missing");
    require(*revision >= 1 && *revision <= kRevision, "its revision is ", *revision,
            ", but onnxfuse " ONNXFUSE_VERSION " knows revisions up to ", kRevision);
    *kernel = new Kernel{{info, signature.name, registration(op).on_gpu}, signature.make(node)};
    return nullptr;
  } catch (...) {
    return node_failure(signature.name, name,
                        "Optimize the original model again, or upgrade onnxfuse if a later "
                        "version wrote this one.");
  }
}

OrtStatus* compute(void* state, OrtKernelContext* context) {
  const auto& [placement, adapter] = *static_cast<const Kernel*>(state);
  try {
    Call call(placement, context);
    adapter->compute(call);
    call.finish();
    return nullptr;
  } catch (...) {
    return node_failure(placement.op, placement.node,
                        "Check the shapes of the model's inputs, or optimize the original model "
                        "again.");
  }
}

template <int kInput> size_t alias_output(int** inputs, int** outputs) {
  static int input = kInput, output = 0;
  *inputs = &input, *outputs = &output;
  return 1;
}

Registration::Registration(Signature op_signature, bool gpu)
    : CustomOp{}, signature(std::move(op_signature)), on_gpu(gpu) {
  using Op = const OrtCustomOp*;
  version = kApiVersion;
  GetName = [](Op op) { return signature_of(op).name; };
  GetExecutionProviderType = [](Op op) {
    return registration(op).on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  GetInputTypeCount = [](Op op) { return signature_of(op).inputs.size(); };
  GetInputType = [](Op op, size_t i) -> int { return signature_of(op).inputs[i].type; };
  GetInputCharacteristic = [](Op op, size_t i) -> int {
    return signature_of(op).inputs[i].presence;
  };
  GetInputMemoryType = [](Op op, size_t i) -> int {
    const bool copy_to_host = registration(op).on_gpu && signature_of(op).inputs[i].on_host;
    return copy_to_host ? kHostInput : kProviderMemory;
  };
  GetOutputTypeCount = [](Op op) { return signature_of(op).outputs.size(); };
  GetOutputType = [](Op op, size_t i) -> int { return signature_of(op).outputs[i].type; };
  GetOutputCharacteristic = [](Op op, size_t i) -> int {
    return signature_of(op).outputs[i].presence;
  };
  GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Op) { return 1; };
  GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Op) { return 1; };
  if (signature.destination >= 0) {
    GetAliasMap = signature.destination == 1 ? alias_output<1> : alias_output<kDestination>;
    ReleaseAliasMap = [](int*, int*) {};
  }
  CreateKernelV2 = create_kernel;
  KernelComputeV2 = compute;
  KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
}

// Never freed: a session may outlive the library's static objects while the process exits.
OrtCustomOpDomain* make_domain() {
  static auto* const registrations = new std::deque<Registration>;
  OrtCustomOpDomain* domain = nullptr;
  check(CreateCustomOpDomain(kDomain, &domain));
  for (const bool on_gpu : {true, false})
    for (const ElementType type : {kFloat, kFloat16, kBFloat16})
      for (const Signature& signature : signatures(type))
        check(CustomOpDomain_Add(domain, registrations->emplace_back(signature, on_gpu).handle()));
  return domain;
}

OrtStatus* refuse_old_runtime(const ApiBase& base) {
  // CreateStatus is the first entry of every version's table.
  const auto create_status =
      *reinterpret_cast<const decltype(CreateStatus)::Function*>(base.GetApi(1));
  char message[160];
  std::snprintf(
      message, sizeof message,
      "onnxfuse needs ONNX Runtime 1.27 or later, but this is %s. Upgrade onnxruntime-gpu.",
      base.GetVersionString());
  return create_status(kFail, message);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const ApiBase* base) {
  const OrtApi* table = base->GetApi(kApiVersion);
  if (!table) return refuse_old_runtime(*base);
  api = table;
  try {
    static OrtCustomOpDomain* const domain = make_domain();
    return AddCustomOpDomain(options, domain);
  } catch (const std::exception& error) {
    return CreateStatus(kFail, error.what());
  }
}

}  // namespace onnxfuse::ort

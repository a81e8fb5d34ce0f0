// The library's entry point for ONNX Runtime: the callbacks behind each op of the table.
#include <array>
#include <climits>
#include <cstdio>
#include <deque>
#include <map>
#include <utility>

#include "core/error.hpp"
#include "core/family.hpp"
#include "core/json.hpp"
#include "ort/memo.hpp"
#include "ort/operator.hpp"
#include "ort/status.hpp"

namespace onnxfuse::ort {
namespace {

constexpr const char* kDomain = "ai.onnxfuse";

Presence presence_of(const Parameter& parameter) {
  if (parameter.arity == Arity::kOne) return kRequired;
  return parameter.arity == Arity::kOptional ? kOptional : kVariadic;
}

// One op with one choice of types, on one provider. ONNX Runtime sees only the CustomOp at its
// start.
struct Registration : CustomOp {
  Registration(const OpSpec& spec, Signature signature, bool on_gpu);

  int element_type(const Parameter& parameter) const {
    switch (parameter.holds) {
      case Holds::kT:
        return onnx_type_of(signature.type);
      case Holds::kInput:
        return onnx_type_of(signature.input);
      case Holds::kOutput:
        return onnx_type_of(signature.output);
      case Holds::kWeights:
        return onnx_type_of(signature.type == DataType::kUInt8 ? DataType::kInt8 : signature.type);
      case Holds::kBias:
        return signature.type == DataType::kUInt8 ? kInt32 : kFloat;
      case Holds::kInt8:
        return onnx_type_of(DataType::kInt8);
      case Holds::kFloat:
        return kFloat;
      case Holds::kInt32:
        return kInt32;
      case Holds::kInt64:
        return kInt64;
    }
    __builtin_unreachable();
  }

  const OrtCustomOp* handle() const {
    return reinterpret_cast<const OrtCustomOp*>(static_cast<const CustomOp*>(this));
  }

  const OpSpec& spec;
  Signature signature;
  bool on_gpu;
};

const Registration& registration(const OrtCustomOp* op) {
  return *static_cast<const Registration*>(reinterpret_cast<const CustomOp*>(op));
}

const OpSpec& spec_of(const OrtCustomOp* op) { return registration(op).spec; }

struct Kernel {
  Placement placement;
  std::unique_ptr<Operator> adapter;
  Memo memo;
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
  const OpSpec& spec = spec_of(op);
  std::string name;
  try {
    const Node node(info, spec);
    name = node.name();
    const auto revision = node.integer("revision");
    require(revision.has_value(), "attribute revision is missing");
    require(*revision >= 1 && *revision <= kRevision, "its revision is ", *revision,
            ", but onnxfuse " ONNXFUSE_VERSION " knows revisions up to ", kRevision);
    auto adapter = make_adapter(node);
    node.check_all_were_read();
    Placement placement(info, spec, registration(op).on_gpu);
    if (placement.device) require_type_on(*placement.device, registration(op).signature.type);
    *kernel =
        new Kernel{std::move(placement), std::move(adapter), Memo(node, registration(op).on_gpu)};
    return nullptr;
  } catch (...) {
    return node_failure(spec.name, name,
                        "Optimize the original model again, or upgrade onnxfuse if a later "
                        "version wrote this one.");
  }
}

OrtStatus* compute(void* state, OrtKernelContext* context) {
  auto& [placement, adapter, memo] = *static_cast<Kernel*>(state);
  try {
    Call call(placement, context);
    memo.compute(*adapter, call);
    call.finish();
    return nullptr;
  } catch (...) {
    return node_failure(placement.spec.name, placement.node,
                        "Check the shapes of the model's inputs, or optimize the original model "
                        "again.");
  }
}

// In a chain, each further output has its destination one link further on.
template <int kInput, size_t kCount> size_t alias_outputs(int** inputs, int** outputs) {
  static int from[] = {kInput, kInput + kLinkInputs, kInput + 2 * kLinkInputs}, to[] = {0, 1, 2};
  static_assert(kCount <= std::size(to));
  *inputs = from, *outputs = to;
  return kCount;
}

// The output takes over the memory of the input at `position`. The callback gets no argument that
// could say which, so there is one for each.
template <size_t kCount, int... kPositions>
auto alias_for(int position, std::integer_sequence<int, kPositions...>) {
  return std::array{alias_outputs<kPositions, kCount>...}.at(position);
}

Registration::Registration(const OpSpec& op_spec, Signature types, bool gpu)
    : CustomOp{}, spec(op_spec), signature(types), on_gpu(gpu) {
  using Op = const OrtCustomOp*;
  version = kApiVersion;
  GetName = [](Op op) { return spec_of(op).name; };
  GetExecutionProviderType = [](Op op) {
    return registration(op).on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  GetInputTypeCount = [](Op op) { return spec_of(op).inputs.size(); };
  GetInputType = [](Op op, size_t i) -> int {
    return registration(op).element_type(spec_of(op).inputs[i]);
  };
  GetInputCharacteristic = [](Op op, size_t i) -> int {
    return presence_of(spec_of(op).inputs[i]);
  };
  GetInputMemoryType = [](Op op, size_t i) -> int {
    const bool copy_to_host = registration(op).on_gpu && spec_of(op).inputs[i].on_host;
    return copy_to_host ? kHostInput : kProviderMemory;
  };
  GetOutputTypeCount = [](Op op) { return spec_of(op).outputs.size(); };
  GetOutputType = [](Op op, size_t i) -> int {
    return registration(op).element_type(spec_of(op).outputs[i]);
  };
  GetOutputCharacteristic = [](Op op, size_t i) -> int {
    return presence_of(spec_of(op).outputs[i]);
  };
  GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Op) { return 1; };
  GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Op) { return 1; };
  if (const int destination = spec.position_of("destination"); destination >= 0) {
    constexpr std::make_integer_sequence<int, 16> kPositions;
    GetAliasMap = spec.position_of("conv1_destination") < 0
                      ? alias_for<1>(destination, kPositions)
                      : alias_for<std::size(kLinkPrefixes)>(destination, kPositions);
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
    for (const OpSpec& spec : op_table())
      for (const Signature signature : spec.signatures)
        check(CustomOpDomain_Add(domain,
                                 registrations->emplace_back(spec, signature, on_gpu).handle()));
  return domain;
}

// Asking an older runtime for a later table would make it print an error.
int minor_version(const char* version) {
  int major = 0, minor = 0;
  std::sscanf(version, "%d.%d", &major, &minor);
  return major > 1 ? INT_MAX : minor;
}

OrtStatus* refuse_old_runtime(const ApiBase& base) {
  // CreateStatus is the first entry of every version's table.
  const auto create_status =
      *reinterpret_cast<const decltype(CreateStatus)::Function*>(base.GetApi(1));
  char message[160];
  std::snprintf(
      message, sizeof message,
      "onnxfuse needs ONNX Runtime 1.24 or later, but this is %s. Upgrade onnxruntime-gpu.",
      base.GetVersionString());
  return create_status(kFail, message);
}

}  // namespace

std::unique_ptr<Operator> make_adapter(const Node& node) {
  const std::map<std::string_view, std::unique_ptr<Operator> (*)(const Node&)> makers = {
      {"FusedConv", make_fused_conv},           {"FusedConvTranspose", make_fused_conv_transpose},
      {"FusedGemm", make_fused_gemm},           {"QuantizedConv", make_quantized_conv},
      {"Requantize", make_requantize},          {"MobileConv", make_mobile_conv},
      {"ConvChain", make_conv_chain},           {"Pointwise", make_pointwise},
      {"FusedAttention", make_fused_attention}, {"LayerNorm", make_layer_norm},
      {"NormStatistics", make_norm_statistics}, {"Pool", make_pool},
      {"GlobalPool", make_global_pool},         {"ChannelConcat", make_channel_concat},
      {"ChannelGather", make_channel_gather},   {"ChannelInsert", make_channel_insert},
      {"ChannelSplit", make_channel_split},     {"SpatialResize", make_spatial_resize}};
  return makers.at(node.spec().name)(node);
}

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const ApiBase* base) {
  const OrtApi* table = base->GetApi(kApiVersion);
  if (!table) return refuse_old_runtime(*base);
  api = table;
  reads_text_lists = minor_version(base->GetVersionString()) >= kTextListsVersion;
  try {
    static OrtCustomOpDomain* const domain = make_domain();
    return AddCustomOpDomain(options, domain);
  } catch (const std::exception& error) {
    return CreateStatus(kFail, error.what());
  }
}

}  // namespace onnxfuse::ort

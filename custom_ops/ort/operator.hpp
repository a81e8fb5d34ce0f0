// The adapters between ONNX Runtime and the kernels: one for each op in docs/ops.md.
#pragma once

#include <memory>

#include "ort/call.hpp"
#include "ort/node.hpp"

namespace onnxfuse::ort {

// Checks a node's attributes when it is made, and the node's tensors on every run.
class Operator {
 public:
  virtual ~Operator() = default;
  // May be called from several threads at once.
  virtual void compute(Call& call) const = 0;
};

// The adapter of the node's op.
std::unique_ptr<Operator> make_adapter(const Node& node);

std::unique_ptr<Operator> make_fused_conv(const Node& node);
std::unique_ptr<Operator> make_fused_conv_transpose(const Node& node);
std::unique_ptr<Operator> make_fused_gemm(const Node& node);
std::unique_ptr<Operator> make_quantized_conv(const Node& node);
std::unique_ptr<Operator> make_requantize(const Node& node);
std::unique_ptr<Operator> make_mobile_conv(const Node& node);
std::unique_ptr<Operator> make_conv_chain(const Node& node);
std::unique_ptr<Operator> make_pointwise(const Node& node);
std::unique_ptr<Operator> make_fused_attention(const Node& node);
std::unique_ptr<Operator> make_layer_norm(const Node& node);
std::unique_ptr<Operator> make_norm_statistics(const Node& node);
std::unique_ptr<Operator> make_pool(const Node& node);
std::unique_ptr<Operator> make_global_pool(const Node& node);
std::unique_ptr<Operator> make_channel_concat(const Node& node);
std::unique_ptr<Operator> make_channel_gather(const Node& node);
std::unique_ptr<Operator> make_channel_insert(const Node& node);
std::unique_ptr<Operator> make_channel_split(const Node& node);
std::unique_ptr<Operator> make_spatial_resize(const Node& node);

}  // namespace onnxfuse::ort

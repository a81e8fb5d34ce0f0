#include "plan/kernel.hpp"

namespace onnxfuse {

// Each is defined beside its kernel, in kernels/.
void add_sm90_f16(KernelTable& table);
void add_sm90_bf16(KernelTable& table);
void add_sm90_tf32(KernelTable& table);
void add_sm90_image(KernelTable& table);
void add_sm90_stem(KernelTable& table);
void add_sm90_depthwise_f16(KernelTable& table);
void add_sm90_depthwise_bf16(KernelTable& table);
void add_sm90_band(KernelTable& table);
void add_sm90_expand_f16(KernelTable& table);
void add_sm90_expand_bf16(KernelTable& table);
void add_sm80_half(KernelTable& table);
void add_sm80_float(KernelTable& table);
void add_depthwise(KernelTable& table);
void add_narrow(KernelTable& table);
void add_dot(KernelTable& table);
void add_direct(KernelTable& table);

const KernelTable& conv_kernels() {
  static const KernelTable kernels = [] {
    KernelTable table;
    for (auto add : {add_sm90_f16, add_sm90_bf16, add_sm90_tf32, add_sm90_image, add_sm90_stem,
                     add_sm90_depthwise_f16, add_sm90_depthwise_bf16, add_sm90_band,
                     add_sm90_expand_f16, add_sm90_expand_bf16, add_sm80_half, add_sm80_float,
                     add_depthwise, add_narrow, add_dot, add_direct})
      add(table);
    return table;
  }();
  return kernels;
}

}  // namespace onnxfuse

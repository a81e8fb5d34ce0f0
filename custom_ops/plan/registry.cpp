#include "plan/kernel.hpp"

namespace onnxfuse {

// Each is defined beside its kernel, in kernels/.
// clang-format off
namespace sm90 { void add_f16(KernelTable&), add_bf16(KernelTable&), add_tf32(KernelTable&); }
namespace sm90 { void add_int8(KernelTable&); }
namespace sm90::patch { void add_kernels(KernelTable&); }
namespace sm90_chain { void add_f16(KernelTable&), add_bf16(KernelTable&), add_int8(KernelTable&); }
namespace sm90_chain::growth { void add_kernels(KernelTable&); }
namespace sm90_image { void add_kernels(KernelTable&); }
namespace sm90_stem { void add_kernels(KernelTable&); }
namespace sm90_depthwise { void add_f16(KernelTable&), add_bf16(KernelTable&); }
namespace sm90_depthwise { void add_expand_f16(KernelTable&), add_expand_bf16(KernelTable&); }
namespace sm90_sample { void add_kernels(KernelTable&); }
namespace sm90_excite { void add_kernels(KernelTable&); }
namespace sm90_band { void add_kernels(KernelTable&); }
namespace sm80 { void add_half(KernelTable&), add_float(KernelTable&); }
namespace sm80_gemm { void add_kernels(KernelTable&); }
namespace sm80_chain { void add_kernels(KernelTable&); }
namespace sm80_image { void add_kernels(KernelTable&); }
namespace sm80_depthwise { void add_kernels(KernelTable&); }
namespace mobile { void add_kernels(KernelTable&); }
namespace slim { void add_kernels(KernelTable&); }
namespace strip { void add_kernels(KernelTable&); }
namespace narrow { void add_kernels(KernelTable&); }
namespace head { void add_kernels(KernelTable&); }
namespace unfold { void add_kernels(KernelTable&); }
namespace dot { void add_kernels(KernelTable&); }
namespace direct { void add_kernels(KernelTable&); }
// clang-format on

const KernelTable& conv_kernels() {
  static const KernelTable kernels = [] {
    KernelTable table;
#ifdef ONNXFUSE_HOPPER_KERNELS
    for (auto add :
         {sm90::add_f16, sm90::add_bf16, sm90::add_tf32, sm90::add_int8, sm90::patch::add_kernels,
          sm90_image::add_kernels, sm90_stem::add_kernels, sm90_depthwise::add_f16,
          sm90_depthwise::add_bf16, sm90_band::add_kernels, sm90_depthwise::add_expand_f16,
          sm90_depthwise::add_expand_bf16, sm90_chain::add_f16, sm90_chain::add_bf16,
          sm90_chain::add_int8, sm90_chain::growth::add_kernels, sm90_sample::add_kernels,
          sm90_excite::add_kernels})
      add(table);
#endif
    for (auto add :
         {sm80::add_half, sm80::add_float, sm80_gemm::add_kernels, sm80_image::add_kernels,
          sm80_depthwise::add_kernels, strip::add_kernels, narrow::add_kernels, head::add_kernels,
          unfold::add_kernels, dot::add_kernels, direct::add_kernels, sm80_chain::add_kernels,
          mobile::add_kernels, slim::add_kernels})
      add(table);
    return table;
  }();
  return kernels;
}

}  // namespace onnxfuse

#include "kernels/sm80_conv_launch.cuh"

namespace onnxfuse {

void add_sm80_float(KernelTable& table) {
  sm80::add_tiles<float>(table);
  sm80::add_tiles<float, true>(table);
}

}  // namespace onnxfuse

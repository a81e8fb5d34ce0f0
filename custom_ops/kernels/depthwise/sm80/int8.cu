#include "kernels/depthwise/sm80/conv.cuh"

namespace onnxfuse::sm80_depthwise {

void add_int8(KernelTable& table) {
  add_filter<int8_t, Form::kBytes, 3, 1, 7, 2>(table);
  add_filter<int8_t, Form::kBytes, 3, 2, 4>(table);
  add_filter<int8_t, Form::kBytes, 5, 1, 4>(table);
  add_filter<int8_t, Form::kBytes, 5, 2, 4>(table);
}

}  // namespace onnxfuse::sm80_depthwise

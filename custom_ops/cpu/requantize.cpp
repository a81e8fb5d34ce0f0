#include "ops/bytes/requantize.hpp"

namespace onnxfuse {

const char* run_on_cpu(const Requantize& step) {
  step.with_types([&]<class Input, class Output>(Input, Output) {
    for (int64_t pixel = 0; pixel < step.pixels; ++pixel) {
      const auto* x = static_cast<const Input*>(step.input);
      auto* y = static_cast<Output*>(step.output) + pixel * (step.channels + step.output_gap);
      x += pixel * (step.channels + step.input_gap);
      for (int64_t c = 0; c < step.channels; ++c) {
        float value = float(x[c]);
        if constexpr (sizeof(Input) == 1) value = step.input_grid.value_of(x[c]);
        if constexpr (sizeof(Output) == 1)
          y[c] = step.output_grid.byte_for(step.clamp(value));
        else
          y[c] = Output(step.clamp(value));
      }
    }
  });
  return "cpu_requantize";
}

}  // namespace onnxfuse

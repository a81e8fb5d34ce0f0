// The table entries and cost model of the Ampere implicit-GEMM kernel.
#pragma once

#include "core/error.hpp"
#include "kernels/gemm/sm80/conv.cuh"
#include "plan/cost.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse::sm80 {

struct Variant {
  DataType type;
  int rows, columns, threads, shared_bytes;
  bool vectors;  // loads 16 bytes at a time
  bool exact;    // true float32
};

class Kernel final : public ConvKernel {
 public:
  Kernel(const Variant& variant, void (*function)(Params))
      : ConvKernel(join_text(
            "sm80_", variant.exact ? name_of(variant.type) : tensor_core_name_of(variant.type), "_",
            variant.rows, "x", variant.columns, variant.vectors ? "" : "_unaligned")),
        variant_(variant),
        function_(function) {}

  std::optional<double> predict(const ConvProblem& problem, const Device& device) const override {
    if (!accepts(problem)) return {};
    const Params p = geometry(problem);
    const int64_t count = blocks(p);
    if (count > INT32_MAX) return {};
    const double steps = ceil_div(p.length * size_of(problem.type), kRowBytes);
    const double area = variant_.rows * variant_.columns;
    const double loads = (variant_.rows + variant_.columns) * (variant_.vectors ? 1.44
                                                               : p.paired_loads ? 8
                                                                                : 16);
    const double step = cost::overlapped(area / (variant_.exact ? 3 : 8.4), loads);
    const double epilogue = area / (p.aligned_output ? 5.5 : 2.5) + 33;
    const double latency = steps * (variant_.vectors ? 990 : p.paired_loads ? 1400 : 4100) + 190;
    const double rounds = ceil_div<int64_t>(count, device.multiprocessors);
    const double clocks =
        cost::overlapped(rounds * (steps * step + epilogue), std::ceil(rounds / 3) * latency);
    return 2 +
           cost::overlapped(clocks / cost::kClocksPerMicrosecond, cost::memory(problem, device));
  }

  void run(const ConvProblem& problem, const ConvBuffers& buffers, const Device& device,
           cudaStream_t stream) const override {
    Params p = geometry(problem);
    p.out = OutputStage(problem, buffers), p.input = buffers.input, p.weights = buffers.weights;
    launch(function_, {dim3(unsigned(blocks(p))), dim3(variant_.threads), variant_.shared_bytes},
           device, stream, p);
  }

 private:
  bool accepts(const ConvProblem& problem) const {
    if (problem.type != variant_.type || !problem.has_plain_input() ||
        !problem.has_32_bit_indices())
      return false;
    if (problem.type == DataType::kFloat32 && !variant_.exact && !problem.allow_tf32) return false;
    double positions = problem.batch, phases = 1;
    for (const Axis& axis : problem.axes) {
      if (problem.transposed && axis.stride > 1 && axis.dilation > 1) return false;
      positions *= axis.output, phases *= problem.transposed ? axis.stride : 1;
    }
    const bool vectors =
        problem.aligned && problem.group_channels() * size_of(problem.type) % 16 == 0;
    return vectors == variant_.vectors && positions * phases < 1e15 &&
           problem.taps() * problem.group_channels() < 1 << 28;
  }

  Params geometry(const ConvProblem& problem) const {
    Params p{};
    p.transposed = problem.transposed, p.batch = int(problem.batch),
    p.channels = int(problem.channels);
    p.group_channels = Divisor(problem.group_channels()), p.groups = Divisor(problem.groups);
    p.group_filters = int(problem.group_filters());
    p.tiles_per_group = Divisor(ceil_div(p.group_filters, variant_.columns));
    p.aligned_output = problem.aligned && problem.group_filters() * size_of(problem.type) % 16 == 0;
    p.paired_loads = problem.aligned && problem.group_channels() * size_of(problem.type) % 4 == 0;
    p.filter_elements = problem.taps() * problem.group_channels();
    p.length = p.group_channels.value();
    for (int i = 0; i < 3; ++i) {
      const Axis& axis = problem.axes[i];
      const int64_t phases = problem.transposed ? axis.stride : 1;
      p.axes[i] = {.phases = Divisor(phases),
                   .positions = Divisor(ceil_div(axis.output, phases)),
                   .taps = Divisor(ceil_div(axis.kernel, phases)),
                   .input = int(axis.input),
                   .output = int(axis.output),
                   .kernel = int(axis.kernel),
                   .pad = int(axis.pad),
                   .input_step = int(axis.stride),
                   .tap_step = int(problem.transposed ? -axis.dilation : axis.dilation)};
      p.length *= p.axes[i].taps.value();
    }
    return p;
  }

  int64_t blocks(const Params& p) const {
    int64_t rows = p.batch;
    double others = double(p.groups.value()) * p.tiles_per_group.value();
    for (const AxisWalk& axis : p.axes)
      rows *= axis.positions.value(), others *= axis.phases.value();
    return int64_t(std::fmin(ceil_div<int64_t>(rows, variant_.rows) * others, 1e18));
  }

  Variant variant_;
  void (*function_)(Params);
};

template <class T, int kTilesM, int kColumns, int kWarpsM, int kWarpsN, bool kVectors, bool kExact>
void add_tile(KernelTable& table) {
  using Shape = Tile<T, kTilesM, kColumns, kWarpsM, kWarpsN, kExact>;
  const Variant variant{kDataTypeOf<T>,      Shape::kHeight, Shape::kWidth, Shape::kThreads,
                        Shape::kSharedBytes, kVectors,       kExact};
  table.push_back(std::make_unique<Kernel>(
      variant, conv<T, kTilesM, kColumns, kWarpsM, kWarpsN, kVectors, kExact>));
}

template <class T, bool kExact = false> void add_tiles(KernelTable& table) {
  add_tile<T, 2, 64, 4, 2, true, kExact>(table);
  add_tile<T, 2, 32, 2, 2, true, kExact>(table);
  add_tile<T, 2, 32, 4, 1, true, kExact>(table);
  add_tile<T, 1, 32, 4, 2, false, kExact>(table);
}

}  // namespace onnxfuse::sm80

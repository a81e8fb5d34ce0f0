#include <algorithm>
#include <memory>

#include "api/measure.hpp"
#include "ops/conv_reference.hpp"
#include "plan/blocks.hpp"
#include "plan/kernel.hpp"

namespace onnxfuse {
namespace {

constexpr int kThreads = 256, kBlocks = 1024;
constexpr int64_t kSamples = 1 << 16;  // outputs compared with the reference

// Multiples of `scale` / 8 in [-scale, scale]. With few bits, products are exact in every type.
template <class T> __global__ void fill(T* values, int64_t count, uint64_t seed, float scale) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    uint64_t bits = (i + (seed << 40)) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93;
    values[i] = T((int((bits >> 40) % 17) - 8) * scale / 8);
  }
}

// Every output if there are few, else a spread over all pixels and filters.
__device__ int64_t sampled(int64_t sample, int64_t count) {
  return count <= kSamples ? sample : sample * 2654435761 % count;
}

template <class T>
__global__ void expect(ConvProblem problem, ConvBuffers buffers, float* expected) {
  const int64_t count = problem.output_pixels() * problem.filters;
  if (const int64_t i = blockIdx.x * kThreads + threadIdx.x; i < min(count, kSamples))
    expected[i] = output_element<T>(problem, buffers, sampled(i, count));
}

// One of a problem's outputs, and what its samples must be.
struct Result {
  void* data;
  int64_t count, filters, gap;
  float* expected;

  template <class T> __device__ float at(int64_t index) const {
    return float(static_cast<const T*>(data)[index + (gap ? index / filters * gap : 0)]);
  }
};

template <class T> __global__ void adopt(Result result) {
  if (const int64_t i = blockIdx.x * kThreads + threadIdx.x; i < min(result.count, kSamples))
    result.expected[i] = result.at<T>(sampled(i, result.count));
}

// The output was filled with NaN beforehand, so an element that was never written shows too.
template <class T> __global__ void compare(Result result, float tolerance, int* wrong) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < result.count; i += kBlocks * kThreads) {
    if (isnan(result.at<T>(i))) *wrong = 1;
    if (i >= kSamples) continue;
    const float actual = result.at<T>(sampled(i, result.count)), expected = result.expected[i];
    if (!(actual == expected || fabsf(actual - expected) <= tolerance * (1 + fabsf(expected))))
      *wrong = 1;
  }
}

// Runs a block with every stage apart, which gives the answer that a block's kernels must match.
class SeparateLayers final : public PartRunner {
 public:
  SeparateLayers(const Device& device, DeviceMemory& memory, cudaStream_t stream)
      : device_(device), memory_(memory), stream_(stream) {}

  void* scratch(size_t bytes) override { return memory_.allocate(bytes); }
  void run(const ConvProblem& problem, const ConvBuffers& operands) override {
    if (problem.stages()) return run_apart(problem, operands, *this);
    const ConvPlan plan(problem, device_, rank_kernels(problem, device_).front().kernel);
    ConvBuffers buffers = operands;
    buffers.workspace = scratch(plan.workspace_bytes());
    plan.run(buffers, stream_);
  }
  void run(const Pool& pool) override { run_on_gpu(pool, device_, stream_); }
  void run(const GlobalPool& pool) override { run_on_gpu(pool, device_, stream_); }

 private:
  const Device& device_;
  DeviceMemory& memory_;
  cudaStream_t stream_;
};

template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              std::integral_constant<decltype(kDestroy), kDestroy>>;

// Random operands for one problem, and what the output must be.
class Trial {
 public:
  Trial(const ConvProblem& problem, const Device& device, size_t workspace_bytes)
      : problem_(problem) {
    cudaStream_t stream;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    stream_.reset(stream);
    for (auto* owner : {&start_, &stop_}) {
      cudaEvent_t event;
      check_cuda(cudaEventCreate(&event), "creating an event");
      owner->reset(event);
    }
    make_operands();
    buffers_.workspace = memory_.allocate(workspace_bytes);
    wrong_ = static_cast<int*>(memory_.allocate(sizeof(int)));
    if (problem.stages()) SeparateLayers(device, memory_, stream).run(problem, buffers_);
    with_type(problem.type, [&](auto value) {
      using T = decltype(value);
      for (const Result& result : results_) {
        if (problem.stages())
          adopt<T><<<kSamples / kThreads, kThreads, 0, stream>>>(result);
        else
          expect<T>
              <<<kSamples / kThreads, kThreads, 0, stream>>>(problem, buffers_, result.expected);
      }
    });
  }

  bool check(const ConvPlan& plan) {
    const cudaStream_t stream = stream_.get();
    for (const Result& result : results_)
      check_cuda(cudaMemsetAsync(result.data, 0xff, bytes_of(result), stream),
                 "clearing the output");
    check_cuda(cudaMemsetAsync(wrong_, 0, sizeof(int), stream), "clearing a flag");
    plan.run(buffers_, stream);
    // One rounding of the output, and of an input that has been through an activation. Separate
    // layers also round what lies between them.
    const float tolerance =
        (problem_.type == DataType::kBFloat16 ? 0x1p-6f : 0x1p-9f) * (problem_.stages() ? 4 : 1);
    with_type(problem_.type, [&](auto value) {
      for (const Result& result : results_)
        compare<decltype(value)><<<kBlocks, kThreads, 0, stream>>>(result, tolerance, wrong_);
    });
    int wrong = 0;
    check_cuda(cudaGetLastError(), "launching a comparison");
    check_cuda(cudaMemcpyAsync(&wrong, wrong_, sizeof(int), cudaMemcpyDeviceToHost, stream),
               plan.kernel_name().c_str());
    check_cuda(cudaStreamSynchronize(stream), plan.kernel_name().c_str());
    return !wrong;
  }

  // Replays a graph of `launches`, and stops after one replay if that is slower than `give_up`.
  double time(const ConvPlan& plan, int launches, double give_up) {
    const cudaStream_t stream = stream_.get();
    const auto graph = capture(plan, launches);
    cudaGraphExec_t handle;
    check_cuda(cudaGraphInstantiate(&handle, graph.get()), "instantiating a graph");
    const Owned<cudaGraphExec_t, cudaGraphExecDestroy> replay(handle);
    check_cuda(cudaGraphLaunch(handle, stream), "replaying a graph");  // the first is slow
    double best = INFINITY;
    for (int round = 0; round < 3 && (round == 0 || best < give_up); ++round) {
      // An untimed launch ahead keeps the GPU busy while the host submits the graph.
      plan.run(buffers_, stream);
      check_cuda(cudaEventRecord(start_.get(), stream), "recording an event");
      check_cuda(cudaGraphLaunch(handle, stream), "replaying a graph");
      check_cuda(cudaEventRecord(stop_.get(), stream), "recording an event");
      check_cuda(cudaEventSynchronize(stop_.get()), "timing a kernel");
      float milliseconds;
      check_cuda(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "reading a time");
      best = std::min(best, milliseconds * 1e3 / launches);
    }
    return best;
  }

 private:
  Owned<cudaGraph_t, cudaGraphDestroy> capture(const ConvPlan& plan, int launches) {
    check_cuda(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal),
               "capturing a graph");
    for (int i = 0; i < launches; ++i) plan.run(buffers_, stream_.get());
    cudaGraph_t graph;
    check_cuda(cudaStreamEndCapture(stream_.get(), &graph), "capturing a graph");
    return Owned<cudaGraph_t, cudaGraphDestroy>(graph);
  }

  void* random(DataType type, int64_t count, float scale = 1) {
    void* values = memory_.allocate(count * size_of(type));
    with_type(type, [&](auto value) {
      fill<<<kBlocks, kThreads, 0, stream_.get()>>>(static_cast<decltype(value)*>(values), count,
                                                    ++seed_, scale);
    });
    return values;
  }

  void make_operands() {
    const ConvProblem& p = problem_;
    const auto floats = [&](bool wanted, int64_t count) {
      return wanted ? static_cast<const float*>(random(DataType::kFloat32, count)) : nullptr;
    };
    const auto weights = [&](int64_t filters, int64_t length) {
      return random(p.type, filters * length, std::exp2(1 - std::round(std::log2(length) / 2)));
    };
    const auto layer = [&](int64_t filters, int64_t length) {
      return filters && length ? DenseLayer{weights(filters, length), floats(true, filters)}
                               : DenseLayer{};
    };
    buffers_.input = random(p.input_type, p.input_pixels() * p.input_pitch());
    buffers_.weights = weights(p.filters, p.taps() * p.group_channels());
    buffers_.input_scale = floats(p.prologue.affine, p.channels);
    buffers_.input_shift = floats(p.prologue.affine, p.channels);
    if (p.prologue.gate) buffers_.input_gate = random(p.type, p.batch * p.channels);
    buffers_.epilogue.bias = floats(true, p.filters);
    buffers_.epilogue.scale = floats(p.epilogue.affine, p.filters);
    buffers_.epilogue.shift = floats(p.epilogue.affine, p.filters);
    buffers_.epilogue.slope = floats(p.epilogue.first.kind == ActivationKind::kPRelu, p.filters);
    buffers_.epilogue.slope2 = floats(p.epilogue.second.kind == ActivationKind::kPRelu, p.filters);
    if (p.epilogue.residual != Residual::kNone)
      buffers_.epilogue.residual = random(p.type, p.output_pixels() * p.residual_pitch());
    buffers_.expand = layer(p.channels, p.expansion.channels);
    buffers_.squeeze = layer(p.excitation.hidden, p.filters);
    buffers_.excite = layer(p.filters, p.excitation.hidden);
    if (p.shortcut.channels) {
      buffers_.shortcut_input = random(p.type, p.shortcut_pixels() * p.shortcut.channels);
      buffers_.shortcut_weights = weights(p.filters, p.shortcut.channels);
    }
    buffers_.output = add_result(p.stored_pixels(), p.output_gap);
    if (p.excitation.hidden) buffers_.gate_output = add_result(p.batch, 0);
  }

  void* add_result(int64_t pixels, int64_t gap) {
    Result& result =
        results_.emplace_back(Result{nullptr, pixels * problem_.filters, problem_.filters, gap});
    result.expected = static_cast<float*>(memory_.allocate(kSamples * sizeof(float)));
    return result.data = memory_.allocate(bytes_of(result));
  }

  size_t bytes_of(const Result& result) const {
    return result.count / result.filters * (result.filters + result.gap) * size_of(problem_.type);
  }

  const ConvProblem problem_;
  DeviceMemory memory_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaEvent_t, cudaEventDestroy> start_, stop_;
  ConvBuffers buffers_;
  std::vector<Result> results_;
  int* wrong_;
  uint64_t seed_ = 0;
};

}  // namespace

std::vector<Measurement> measure(const ConvProblem& problem, const Device& device) {
  const std::vector<RankedKernel> candidates = rank_kernels(problem, device);
  size_t workspace_bytes = 0;
  for (const RankedKernel& candidate : candidates)
    workspace_bytes =
        std::max(workspace_bytes, ConvPlan(problem, device, candidate.kernel).workspace_bytes());
  Trial trial(problem, device, workspace_bytes);
  std::vector<Measurement> results;
  double best = INFINITY;
  for (const RankedKernel& candidate : candidates) {
    if (candidate.kernel->name() == "direct" && !results.empty()) continue;
    const ConvPlan plan(problem, device, candidate.kernel);
    Measurement& result = results.emplace_back(candidate, trial.check(plan), INFINITY);
    if (!result.correct) continue;
    // The same count for every candidate, so that the graph's own start weighs on all alike.
    const int launches = int(std::clamp(150 / candidates.front().microseconds, 4.0, 24.0));
    result.microseconds = trial.time(plan, launches, 2 * best);
    best = std::min(best, result.microseconds);
  }
  return results;
}

}  // namespace onnxfuse

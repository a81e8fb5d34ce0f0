#include <algorithm>
#include <memory>

#include "api/measure.hpp"
#include "api/runner.hpp"
#include "ops/bytes/reference.hpp"
#include "ops/chain.hpp"

namespace onnxfuse {
namespace {

constexpr int kThreads = 256, kBlocks = 1024;
constexpr int64_t kSamples = 1 << 16;  // outputs compared with the reference

// Multiples of `scale` / 8 in [-scale, scale]. With few bits, products are exact in every type.
// Integers are whole ones from -8 to 8, or to 16 from 0.
template <class T> __global__ void fill(T* values, int64_t count, uint64_t seed, float scale) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    uint64_t bits = (i + (seed << 40)) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93;
    const int steps = int((bits >> 40) % 17) - (std::is_unsigned_v<T> ? 0 : 8);
    values[i] = std::is_integral_v<T> ? T(steps) : T(steps * scale / 8);
  }
}

// Every output if there are few, else a spread over all pixels and filters.
__device__ int64_t sampled(int64_t sample, int64_t count) {
  return count <= kSamples ? sample : sample * 2654435761 % count;
}

template <class T>
__global__ void expect(ConvProblem problem, ConvBuffers buffers, float* expected) {
  const int64_t count = problem.output_pixels() * problem.filters;
  if (const int64_t i = blockIdx.x * kThreads + threadIdx.x; i < min(count, kSamples)) {
    const float value = output_element<T>(problem, buffers, sampled(i, count));
    const bool as_byte = problem.types.output == DataType::kUInt8;
    expected[i] = as_byte ? problem.quantization.output.byte_for(value) : value;
  }
}

// One of a problem's outputs, and what its samples must be.
struct Result {
  ConvProblem layer;
  void* data;
  DataType type;
  int64_t count;
  float* expected;

  // The element of the result at `index`, or `absent` if its filter is dropped.
  template <class T> __device__ float at(int64_t index, float absent = 0) const {
    const int64_t position = stored_position(layer, index);
    return position < 0 ? absent : float(static_cast<const T*>(data)[position]);
  }
};

template <class T> __global__ void adopt(Result result) {
  if (const int64_t i = blockIdx.x * kThreads + threadIdx.x; i < min(result.count, kSamples))
    result.expected[i] = result.at<T>(sampled(i, result.count));
}

template <class T> __global__ void poison(Result result) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < result.count; i += kBlocks * kThreads)
    if (const int64_t position = stored_position(result.layer, i); position >= 0)
      memset(static_cast<T*>(result.data) + position, 0xff, sizeof(T));
}

// The output was filled with NaN beforehand, so an element that was never written shows too.
template <class T> __global__ void compare(Result result, float tolerance, int* wrong) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < result.count; i += kBlocks * kThreads) {
    if (isnan(result.at<T>(i))) *wrong = 1;
    if (i >= kSamples) continue;
    const float expected = result.expected[i],
                actual = result.at<T>(sampled(i, result.count), expected);
    const float allowed = sizeof(T) == 1 ? 1 : tolerance * (1 + fabsf(expected));
    if (!(actual == expected || fabsf(actual - expected) <= allowed)) *wrong = 1;
  }
}

template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              std::integral_constant<decltype(kDestroy), kDestroy>>;

// Random operands for one problem, and what the output must be.
class Trial {
 public:
  Trial(const Block& block, const Device& device)
      : block_(block), stream_(make_stream()), runner_(device, stream_.get()) {
    const cudaStream_t stream = stream_.get();
    for (auto* owner : {&start_, &stop_}) {
      cudaEvent_t event;
      check_cuda(cudaEventCreate(&event), "creating an event");
      owner->reset(event);
    }
    for (Step& step : block_.steps) make_operands(step);
    wrong_ = static_cast<int*>(memory_.allocate(sizeof(int)));
    if (block_.size() > 1) {
      runner_.run_separately(block_);
      for (const Result& result : results_)
        with_any_type(result.type, [&](auto value) {
          adopt<decltype(value)><<<kSamples / kThreads, kThreads, 0, stream>>>(result);
        });
    } else {
      with_type_or<int8_t>(block_.layer().types.weights, [&](auto value) {
        expect<decltype(value)><<<kSamples / kThreads, kThreads, 0, stream>>>(
            block_.layer(), block_.main().buffers, results_[0].expected);
      });
    }
  }

  bool check(const ConvPlan& plan, const std::string& name) {
    const cudaStream_t stream = stream_.get();
    for (const Result& result : results_)
      with_any_type(result.type, [&](auto value) {
        poison<decltype(value)><<<kBlocks, kThreads, 0, stream>>>(result);
      });
    check_cuda(cudaMemsetAsync(wrong_, 0, sizeof(int), stream), "clearing a flag");
    runner_.run(block_, plan);
    // One rounding of the output, and of an input that has been through an activation. Separate
    // layers also round what lies between them, as may the pass for a Snake.
    const float tolerance =
        (block_.layer().types.weights == DataType::kBFloat16 ? 0x1p-6f : 0x1p-9f) *
        (block_.size() > 1 || block_.layer().epilogue.has_snake() ? 4 : 1);
    for (const Result& result : results_)
      with_any_type(result.type, [&](auto value) {
        compare<decltype(value)><<<kBlocks, kThreads, 0, stream>>>(result, tolerance, wrong_);
      });
    int wrong = 0;
    check_cuda(cudaGetLastError(), "launching a comparison");
    check_cuda(cudaMemcpyAsync(&wrong, wrong_, sizeof(int), cudaMemcpyDeviceToHost, stream),
               name.c_str());
    check_cuda(cudaStreamSynchronize(stream), name.c_str());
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
      runner_.run(block_, plan);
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
    for (int i = 0; i < launches; ++i) runner_.run(block_, plan);
    cudaGraph_t graph;
    check_cuda(cudaStreamEndCapture(stream_.get(), &graph), "capturing a graph");
    return Owned<cudaGraph_t, cudaGraphDestroy>(graph);
  }

  void* random(DataType type, int64_t count, float scale) {
    void* values = memory_.allocate(count * size_of(type));
    with_any_type(type, [&](auto value) {
      fill<<<kBlocks, kThreads, 0, stream_.get()>>>(static_cast<decltype(value)*>(values), count,
                                                    ++seed_, scale);
    });
    return values;
  }

  void make_operands(Step& step) {
    using enum Operand;
    const ConvProblem& p = step.layer;
    if (step.wiring.stored)
      step.buffers[kY] = add_result(p);
    else if (step.has_place())
      step.buffers[kY] = place_for(p);
    if (step.wiring.kind == StepKind::kNorm) {
      for (const Operand operand : {kScale, kB})
        step.buffers[operand] = random(DataType::kFloat32, p.channels, 1);
      for (const Operand operand : {kSampleScale, kSampleShift})
        step.buffers[operand] = random(p.types.input, p.batch * p.channels, 1);
    }
    if (step.wiring.kind != StepKind::kConv) return;
    // It keeps the sums near 1.
    const float weight_scale =
        std::exp2(1 - std::round(std::log2(p.taps() * p.group_channels()) / 2));
    for (int i = 0; i < kOperands; ++i) {
      const Operand operand = Operand(i);
      const auto [type, elements] = extent_of(p, operand);
      const bool made = operand == kY || (operand == kX && step.wiring.input) ||
                        (operand == kZ && step.wiring.residual);
      if (elements && !made)
        step.buffers[operand] = random(type, elements,
                                       operand == kW        ? weight_scale
                                       : operand == kWScale ? weight_scale / 64
                                                            : 1);
    }
  }

  // A chain may read the channels on either side of a range.
  void* place_for(const ConvProblem& p) {
    const auto [type, elements] = extent_of(p, Operand::kY);
    const int64_t margin = round_up<int64_t>(p.output_gap, 256);
    return static_cast<char*>(random(type, margin + elements, 1)) + margin * size_of(type);
  }

  void* add_result(const ConvProblem& p) {
    results_.push_back({p, place_for(p), p.types.output, p.output_pixels() * p.filters,
                        static_cast<float*>(memory_.allocate(kSamples * sizeof(float)))});
    return results_.back().data;
  }

  static cudaStream_t make_stream() {
    cudaStream_t stream;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return stream;
  }

  Block block_;
  DeviceMemory memory_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Runner runner_;
  Owned<cudaEvent_t, cudaEventDestroy> start_, stop_;
  std::vector<Result> results_;
  int* wrong_;
  uint64_t seed_ = 0;
};

}  // namespace

std::vector<Measurement> measure(const Block& block, const Device& device) {
  const std::vector<Candidate> candidates = rank_candidates(block, device);
  Trial trial(block, device);
  std::vector<Measurement> results;
  double best = INFINITY;
  for (const Candidate& candidate : candidates) {
    const bool is_direct = candidate.kernel ? candidate.name() == "direct"
                                            : block.layer().quantization.summed && !is_chain(block);
    if (is_direct && !results.empty()) continue;
    const ConvPlan plan(block, device, candidate.kernel);
    Measurement& result =
        results.emplace_back(candidate, trial.check(plan, candidate.name()), INFINITY);
    if (!result.correct) continue;
    // The same count for every candidate, so that the graph's own start weighs on all alike.
    const int launches = int(std::clamp(150 / candidates.front().microseconds, 4.0, 24.0));
    result.microseconds = trial.time(plan, launches, 2 * best);
    best = std::min(best, result.microseconds);
  }
  return results;
}

}  // namespace onnxfuse

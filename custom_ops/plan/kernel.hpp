// The interface of a GPU convolution kernel, and the one table of them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/family.hpp"
#include "ops/block.hpp"
#include "ops/conv_features.hpp"
#include "plan/forward.hpp"

namespace onnxfuse {

struct StepPattern {
  Features features;  // the most that the step may use
  Wiring wiring;
};

// The step that makes a norm of the main step's result. statistics_of() gives its op.
inline constexpr StepPattern kNormStep{{}, {StepKind::kNorm, 1}};

// A list of steps that a kernel runs whole.
using Pattern = std::vector<StepPattern>;

// All that the planner knows of a kernel before it asks for a schedule.
struct Declaration {
  std::string name;  // tuning records hold it
  Abilities needs;
  std::vector<Pattern> patterns;
};

// Where a kernel runs.
struct Queue {
  const Device& device;
  cudaStream_t stream;
  void* workspace;
};

// It is asked only about blocks that fit one of its patterns, on devices with what it needs.
class ConvKernel {
 public:
  explicit ConvKernel(Declaration declaration) : declaration_(std::move(declaration)) {}
  virtual ~ConvKernel() = default;

  const Declaration& declaration() const { return declaration_; }
  const std::string& name() const { return declaration_.name; }

  // The expected microseconds and the workspace, or nothing if the sizes do not suit. Both are
  // pure.
  virtual std::optional<double> predict(const Block& block, const Pricing& pricing) const = 0;
  virtual std::optional<size_t> workspace_bytes(const Block& block, const Device& device) const = 0;
  // Enqueues a block whose sizes suit.
  virtual void run(const Block& block, const Queue& queue) const = 0;

 private:
  Declaration declaration_;
};

// The device that is being priced.
const Device& device_of(const Pricing& pricing);

// A kernel is a variant and three functions of it. A Schedule may have `workspace_bytes`.
template <class Variant, class Schedule> struct KernelFunctions {
  std::optional<Schedule> (*schedule)(const Variant&, const Block&, const Device&);
  double (*estimate)(const Variant&, const Schedule&, const Block&, const Pricing&);
  void (*run)(const Variant&, Schedule&, const Block&, const Queue&);
};

template <class Variant, class Schedule> class ScheduledKernel final : public ConvKernel {
 public:
  ScheduledKernel(Declaration declaration, const Variant& variant,
                  KernelFunctions<Variant, Schedule> functions)
      : ConvKernel(std::move(declaration)), variant_(variant), functions_(functions) {}

  std::optional<double> predict(const Block& block, const Pricing& pricing) const override {
    const auto plan = functions_.schedule(variant_, block, device_of(pricing));
    if (!plan) return {};
    return functions_.estimate(variant_, *plan, block, pricing);
  }

  std::optional<size_t> workspace_bytes(const Block& block, const Device& device) const override {
    const auto plan = functions_.schedule(variant_, block, device);
    if (!plan) return {};
    if constexpr (requires { plan->workspace_bytes; }) return plan->workspace_bytes;
    return 0;
  }

  void run(const Block& block, const Queue& queue) const override {
    auto plan = functions_.schedule(variant_, block, queue.device);
    functions_.run(variant_, plan.value(), block, queue);
  }

 private:
  Variant variant_;
  KernelFunctions<Variant, Schedule> functions_;
};

struct KernelTable : std::vector<std::unique_ptr<const ConvKernel>> {
  template <class Variant, class Schedule>
  void add(Declaration declaration, const Variant& variant,
           KernelFunctions<Variant, Schedule> functions) {
    push_back(std::make_unique<ScheduledKernel<Variant, Schedule>>(std::move(declaration), variant,
                                                                   functions));
  }
};

// Every kernel. Dispatch, tuning and the tests all read this table.
const KernelTable& conv_kernels();

// Writes the input of with_prepared_input(step.layer) to the workspace.
void prepare_input(const Step& step, const Queue& queue);

}  // namespace onnxfuse

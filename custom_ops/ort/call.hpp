// One run of one node: its tensors, its stream, its scratch memory and its entries in the trace.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/data_type.hpp"
#include "core/device.hpp"
#include "core/trace.hpp"
#include "ops/shape.hpp"
#include "ort/abi.hpp"
#include "ort/node.hpp"

namespace onnxfuse::ort {

// What stays the same over all runs of a node.
struct Placement {
  Placement(const OrtKernelInfo* info, const OpSpec& spec, bool on_gpu);

  std::string node;
  const OpSpec& spec;
  size_t input_count;              // of the node, up to the last that it has
  const Device* device = nullptr;  // null on the CPU provider
  std::unique_ptr<OrtAllocator, std::remove_const_t<decltype(ReleaseAllocator)>> allocator;
  const OrtMemoryInfo* memory = nullptr;  // owned by the allocator
};

struct Tensor {
  std::string_view name;
  bool present = false;
  int element_type = 0;
  Shape shape;
  const void* data = nullptr;

  explicit operator bool() const { return present; }
  bool operator==(const Tensor&) const = default;
  // These throw InvalidArgument when the tensor does not qualify.
  DataType type() const;
  void require_type(DataType type) const;
  void require_rank(int lowest, int highest) const;
};

// Returns memory to ONNX Runtime's arena, which reuses it only in stream order.
struct FreeScratch {
  OrtAllocator* allocator = nullptr;
  void* memory = nullptr;  // A relocated run uses other memory in its place.
  void operator()(void*) const;
};
using Scratch = std::unique_ptr<void, FreeScratch>;

// Memory that a run was given: the output at an index, or else scratch.
struct Claim {
  std::optional<size_t> output;
  Shape shape;   // of an output
  size_t bytes;  // of scratch
  const void* data;
};

// Makes a run of a ConvChain node look like one of a link alone.
struct LinkView {
  int slot;                    // indexes kLinkPrefixes
  Tensor x;                    // the result before it; absent for the first link
  Tensor input_gate;           // the gate of the link before it, if that has one
  Tensor y, gate;              // its own, once they are made
  std::vector<Scratch>& held;  // the results that the node has no output for
  bool has_output = false;
};

class Call {
 public:
  Call(const Placement& placement, OrtKernelContext* context);

  const Device* device() const { return placement_.device; }
  cudaStream_t stream() const { return stream_; }

  // Whether the provider's options let float32 products run as TF32.
  bool allows_tf32() const;

  // By their names in the op table. One that the op does not have is absent.
  bool has_input(std::string_view name) const { return has_input(position_of(name)); }
  Tensor input(std::string_view name) {
    return input(link ? position_of(name) : placement_.spec.position_of(name), name);
  }
  Tensor optional_input(std::string_view name) {
    return link && name == "input_gate" ? link->input_gate
                                        : optional_input(position_of(name), name);
  }
  void require_no_refused_input() const;
  // By position, with a name for messages.
  bool has_input(int index) const;
  Tensor input(int index, std::string_view name);
  Tensor optional_input(int index, std::string_view name);
  // The same, but not counted in the trace.
  Tensor peek(int index, std::string_view name = "an input") const;
  // Null for an output that the node leaves out. May be null for an empty one.
  void* output(size_t index, const Shape& shape, DataType type);
  // The same, but not counted in the trace.
  void* open_output(size_t index, const Shape& shape);
  Scratch scratch(size_t bytes);

  // Calls `run`, which does the work and returns its kernel's name. During a trace it is recorded
  // with the Work that `describe` returns, and the bytes of the tensors fetched since the last one.
  template <class Run, class Describe> void launch(Run run, Describe describe) {
    launched_ = true;
    if (!tracing()) return void(run());
    Launch record{placement_.node, placement_.spec.name, device() != nullptr, describe(), bytes_};
    if (record.work.bytes > 0) record.bytes = int64_t(record.work.bytes);
    record.work.blocks = enclosing_blocks;
    bytes_ = 0;
    trace(std::move(record), stream_, run);
  }

  // Launches one of the steps in ops/ on the node's provider.
  template <class Step> void launch_step(const Step& step, double flops, double bytes = 0) {
    launch([&] { return device() ? run_on_gpu(step, *device(), stream_) : run_on_cpu(step); },
           [&] { return Work{flops, "", bytes}; });
  }

  // Gives a run that had nothing to compute its entry in the trace.
  void finish();

  // During a trace, the blocks that are being run as their parts, outermost first.
  std::vector<std::string> enclosing_blocks;
  // While this is set, each output and each piece of scratch is added to it.
  std::vector<Claim>* claims = nullptr;
  // While this is set, inputs by name and outputs are that link's.
  LinkView* link = nullptr;

 private:
  void* node_output(size_t index, const Shape& shape, DataType type);
  // Most nodes have few of their op's inputs, and the others cost no search and no call.
  int position_of(std::string_view name) const {
    if (link) return link_position(placement_.spec, link->slot, name);
    return placement_.spec.position_of(name, placement_.input_count);
  }

  const Placement& placement_;
  OrtKernelContext* context_;
  cudaStream_t stream_ = nullptr;
  int64_t bytes_ = 0;
  bool launched_ = false;
};

// Whether the node's inputs of these names are all initializers or left out.
class ConstantInputs {
 public:
  ConstantInputs(const Node& node, std::initializer_list<std::string_view> inputs);
  bool hold(Call& call) const;

 private:
  std::vector<int> others_;
};

}  // namespace onnxfuse::ort

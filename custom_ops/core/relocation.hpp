// Moves the tensors between a model's nodes out of ONNX Runtime's arena, into memory that one CUDA
// graph can own. It suits a model in which no other kernel reads or writes them.
//
// It follows two runs on one thread. The first only shows how long each tensor lives. In the
// second, the nodes use the places that were planned from that, and their launches are kept.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <vector>

#include "core/ready_launch.hpp"

namespace onnxfuse {

class Relocation {
 public:
  // The model's inputs and outputs lie at the `bound` addresses, and stay there.
  explicit Relocation(std::set<const void*> bound) : bound_(std::move(bound)) {}

  // Between the runs: lays the tensors out, and returns the bytes that they need.
  size_t plan();
  void move_to(void* memory);

  // During a run. Each takes an address from ONNX Runtime, and returns the one to use.
  void start_node();
  const void* input(const void* data);
  void* output(void* data, size_t bytes);
  void* scratch(void* data, size_t bytes);

  std::vector<ReadyLaunch> launches;

 private:
  struct Life {
    size_t bytes;
    int first_node, last_node;
    size_t offset = 0;
  };

  void* use(size_t tensor, const void* data);

  std::set<const void*> bound_;
  std::vector<Life> lives_;                  // in the order of their births
  std::map<const void*, size_t> tensor_at_;  // the latest at each of the arena's addresses
  std::set<size_t> in_this_node_;
  size_t born_ = 0;
  int node_ = 0;
  char* memory_ = nullptr;
};

// The one that this thread's runs follow.
inline thread_local Relocation* relocation = nullptr;

}  // namespace onnxfuse

#include "core/relocation.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/portable.hpp"

namespace onnxfuse {
namespace {

constexpr size_t kAlignment = 256;  // as in the arena, so that the same kernels are chosen
constexpr const char* kOtherRun = "the run differs from the one that its memory was planned from";

}  // namespace

// The largest first, each at the lowest offset that is free for all its life.
size_t Relocation::plan() {
  std::vector<Life*> order;
  for (Life& life : lives_) order.push_back(&life);
  std::ranges::stable_sort(order, std::greater{}, &Life::bytes);
  std::multimap<size_t, const Life*> placed;
  size_t total = kAlignment;
  for (Life* life : order) {
    for (const auto& [offset, other] : placed) {
      if (other->last_node < life->first_node || life->last_node < other->first_node) continue;
      if (life->offset + life->bytes <= offset) break;
      life->offset = std::max(life->offset, offset + other->bytes);
    }
    placed.emplace(life->offset, life);
    total = std::max(total, life->offset + life->bytes);
  }
  return total;
}

void Relocation::move_to(void* memory) {
  memory_ = static_cast<char*>(memory);
  tensor_at_.clear(), in_this_node_.clear(), launches.clear();
  born_ = node_ = 0;
}

void Relocation::start_node() { ++node_, in_this_node_.clear(); }

const void* Relocation::input(const void* data) {
  const auto found = tensor_at_.find(data);
  return found == tensor_at_.end() ? data : use(found->second, data);  // a constant, or bound
}

void* Relocation::output(void* data, size_t bytes) {
  if (!data || !bytes || bound_.contains(data)) return data;
  // An output that takes over an input's memory goes on with its life.
  const auto found = tensor_at_.find(data);
  if (found != tensor_at_.end() && in_this_node_.contains(found->second))
    return use(found->second, data);
  tensor_at_[data] = born_;
  return scratch(data, bytes);
}

void* Relocation::scratch(void* data, size_t bytes) {
  bytes = round_up(bytes, kAlignment);
  if (!memory_) lives_.push_back({bytes, node_, node_});
  require(
      born_ < lives_.size() && lives_[born_].bytes == bytes && lives_[born_].first_node == node_,
      kOtherRun);
  return use(born_++, data);
}

void* Relocation::use(size_t tensor, const void* data) {
  Life& life = lives_[tensor];
  in_this_node_.insert(tensor);
  if (!memory_) life.last_node = node_;
  require(node_ <= life.last_node, kOtherRun);
  return memory_ ? memory_ + life.offset : const_cast<void*>(data);
}

}  // namespace onnxfuse

#include "kernels/chain/form.hpp"

#include <utility>

#include "core/error.hpp"
#include "kernels/gemm/fusions.hpp"
#include "ops/chain.hpp"
#include "plan/cost.hpp"

namespace onnxfuse::chain {
namespace {

bool is_whole_vectors(int64_t channels, const ConvProblem& layer) {
  return channels * size_of(layer.types.weights) % 16 == 0;
}

std::optional<Role> role_of(const Link& link) {
  Role role{link.block.main(), link.stored};
  ConvProblem& layer = role.step.layer = whole_sum(link.block);
  if (const Step* shortcut = shortcut_of(link.block)) {
    role.far.push_back(terms_of(*shortcut, 0, shortcut->layer.channels));
    if (!layer.types.is_quantized()) std::swap(layer.epilogue.first, layer.epilogue.second);
  }
  if (!layer.epilogue.is_common() || !is_whole_vectors(layer.channels | layer.filters, layer))
    return {};
  return role;
}

// Divides the reader's input into what the maker has on the chip, and the rest.
bool connect(const Role& maker, Layer& made, Role& reader, int64_t offset) {
  const ConvProblem& layer = reader.step.layer;
  const Overlap overlap(maker.step.layer, layer, offset);
  made.first_read = int(overlap.begin - offset), made.end_read = int(overlap.end - offset);
  reader.near = terms_of(reader.step, overlap.begin, overlap.end);
  if (overlap.begin > 0)
    reader.far.push_back(terms_of(reader.step, 0, overlap.begin));
  else if (overlap.end < layer.channels)
    reader.far.push_back(terms_of(reader.step, overlap.end, layer.channels));
  return layer.is_pointwise() && is_whole_vectors(offset, layer) &&
         (overlap.begin == 0 || overlap.end == layer.channels);
}

Layer layer_of(const Step& step, bool stored, const Layer& before) {
  return {.out = OutputStage(step.layer, step.buffers),
          .bytes = ByteStage(step.layer, step.buffers),
          .pieces = int(ceil_div<int64_t>(step.layer.filters, kPiece)),
          .first_factors = before.first_factors + before.pieces,
          .stored = stored,
          .loads = step.layer.epilogue.residual != Residual::kNone && !step.wiring.residual};
}

// Of two links, the first is the body if its input and the second's sums fit on the chip.
bool has_head(const std::vector<Link>& links) {
  if (links.size() == 3 || shortcut_of(links[1].block)) return true;
  const ConvProblem& first = links[0].block.layer();
  return !shortcut_of(links[0].block) &&
         !(first.is_pointwise() && first.axes[0] == Axis{} && first.channels <= kMostColumns &&
           links[1].block.layer().filters <= kMostColumns);
}

}  // namespace

Terms terms_of(const Step& step, int64_t begin, int64_t end) {
  const auto from = [&](Operand operand) -> const void* {
    const char* const data = step.buffers.get<char>(operand);
    return data ? data + begin * size_of(step.layer.types.weights) : nullptr;
  };
  Terms terms{step.layer, from(Operand::kX), from(Operand::kW), step.layer.channels};
  terms.layer.channels = end - begin, terms.layer.input_gap += step.layer.channels - (end - begin);
  return terms;
}

std::vector<Pattern> patterns_of(DataType type) {
  using enum Feature;
  const bool bytes = type == DataType::kInt8;
  const Features operands = {bytes ? kInt8 : on_tensor_cores(type), kVariableWeights};
  const Features plain =
      bytes ? kQuantizedEpilogue | kDepth
            : operands | kCommonEpilogue | Features{kInputRange, kResidual, kResidualRange, kDepth};
  const StepPattern shortcut = {operands | Features{kStride, kBias, kRawSums}, {.stored = false}};
  // With an activation before the addition, the two float sums would no longer be one.
  const Features joined =
      bytes ? plain | kRawSums
            : operands | Features{kInputRange,       kBias,       kResidual, kActivation2,
                                  kUncommonEpilogue, kOutputRange};
  std::vector<Pattern> starts = {{}}, patterns;
  for (const bool stored : {false, true})
    starts.push_back({{plain | kPlanarWindow, {.stored = stored}}});
  for (const Pattern& start : starts)
    for (const int joins : {0, 1}) {
      Pattern pattern = start;
      if (joins) pattern.push_back(shortcut);
      pattern.push_back(
          {joins ? joined : plain, {.input = start.empty() ? 0 : 1 + joins, .residual = joins}});
      if (!start.empty()) patterns.push_back(pattern);
      pattern.push_back({plain, {.input = 1}});
      patterns.push_back(pattern);
      pattern.end()[-2].wiring.stored = false;
      patterns.push_back(pattern);
    }
  return patterns;
}

std::optional<Form> form_of(const Block& block, std::span<const Widths> compiled, Widths own) {
  const std::vector<Link> links = links_of(block);
  std::vector<Role> roles;
  for (const Link& link : links) {
    const std::optional<Role> role = role_of(link);
    if (!role) return {};
    roles.push_back(*role);
  }
  const size_t body = has_head(links);
  Form form{.body = roles[body]};
  if (body > 0) form.head = roles.front();
  if (body + 1 < roles.size()) form.tail = roles.back();

  Layers& p = form.layers;
  p.constant_weights = block.has_constant_weights();
  if (form.head) p.head = layer_of(form.head->step, form.head->stored, {});
  p.body = layer_of(form.body.step, form.body.stored, p.head);
  p.tail.first_factors = p.body.first_factors + p.body.pieces;
  if (form.tail) p.tail = layer_of(form.tail->step, true, p.body);
  p.shortcut.first_factors = p.tail.first_factors + p.tail.pieces;
  if (rounds_shortcut(links[body].block)) {
    p.shortcut = layer_of(*shortcut_of(links[body].block), false, p.tail);
    p.shortcut_pieces = form.body.far.front().pieces();
  }

  if (!form.head)
    form.body.far.push_back(terms_of(form.body.step, 0, form.body.step.layer.channels));
  else if (!connect(*form.head, p.head, form.body, links[1].offset))
    return {};
  if (form.tail && !connect(form.body, p.body, *form.tail, links.back().offset)) return {};
  const auto count = [](const Role& role, int& pieces) {
    for (const Terms& terms : role.far) pieces += terms.pieces();
    return std::ranges::all_of(role.far, [](const Terms& terms) {
      return terms.layer.axes[0] == Axis{} && is_whole_vectors(terms.layer.channels, terms.layer);
    });
  };
  if (!count(form.body, p.held_pieces) || (form.tail && !count(*form.tail, p.far_tail_pieces)))
    return {};
  const auto holds = [&](const Widths& widths) {
    return widths.head >= p.head.pieces * kPiece && widths.tail >= p.tail.pieces * kPiece;
  };
  if (p.held_pieces > kMostHeldPieces || !holds(own) ||
      *std::ranges::find_if(compiled, holds) != own ||
      !(form.head || form.body.step.layer.is_pointwise()))
    return {};
  return form;
}

std::string name_of(const char* family, DataType type, int rows, Widths widths, bool halo) {
  return join_text(family, "_", tensor_core_name_of(type), "_chain_", rows, "x", widths.head, "x",
                   widths.tail, halo ? "_halo" : "");
}

double epilogue_work(const Form& form, const SumTerms& terms, const Pricing& price) {
  const Layers& p = form.layers;
  double work = p.shortcut.pieces * kPiece * price[terms.shortcut];
  for (const Layer* layer : {&p.head, &p.body, &p.tail})
    work += layer->pieces * kPiece *
            (1 + price[terms.curved] * !layer->out.activations[0].is_clamp() +
             price[terms.residual] * layer->loads + price[terms.stored] * layer->stored);
  return work;
}

}  // namespace onnxfuse::chain

#include "ops/chain.hpp"

#include <utility>

#include "core/error.hpp"

namespace onnxfuse {
namespace {

void check_link(const Block& before, const ConvProblem& reader, int64_t offset) {
  const ConvProblem& maker = before.layer();
  require(before.main_index() == before.size() - 1 || before.makes_gate(),
          "a convolution with a pool or a norm cannot come before another");
  require(!before.makes_gate() ||
              (reader.prologue.gate && offset == 0 && reader.channels == maker.filters),
          "the convolution after a gate must read all of its channels through it");
  require(maker.types.output == reader.types.input && !reader.channels_first_input,
          "a step needs a channels-last input of the type that the step before it makes");
  const int64_t pitch = reader.input_pitch();
  const bool in_one_pixel =
      offset > -pitch && offset < pitch &&
      std::max(offset + maker.filters, reader.channels) - std::min<int64_t>(offset, 0) <= pitch;
  require(maker.batch == reader.batch && maker.store == Store{} && maker.output_pitch() == pitch &&
              in_one_pixel && Overlap(maker, reader, offset).size() > 0 &&
              std::ranges::equal(maker.axes, reader.axes, {}, &Axis::output, &Axis::input),
          "a step's input does not have the shape that the step before it makes");
}

// Empty in the last link.
std::string_view link_name_of(const Step& step) {
  const std::string_view name = step.name;
  return name.starts_with("conv") ? name.substr(0, name.find('_')) : "";
}

}  // namespace

Block chain_of(std::vector<Link> links) {
  require(links.size() <= kMostLinks, "a chain has over ", kMostLinks, " convolutions");
  require(links.front().offset == 0, "the first convolution of a chain has no offset");
  for (size_t i = 1; i < links.size(); ++i)
    check_link(links[i - 1].block, links[i].block.entry().layer, links[i].offset);
  Block chain;
  int maker = 0;  // the main step of the link before
  for (size_t i = 0; i < links.size(); ++i) {
    auto& [block, stored, offset] = links[i];
    if (i > 0) {
      Step& entry = block.entry();
      entry.wiring.input = chain.size() + int(&entry - block.steps.data()) - maker;
      entry.offset = offset, entry.buffers[Operand::kX] = nullptr;
      entry.layer.aligned &= offset * size_of(entry.layer.types.input) % 16 == 0;
    }
    maker = chain.size() + block.main_index();
    if (i + 1 < links.size()) {
      if (block.makes_gate()) block.steps.back().wiring.stored = false;
      block.steps[block.main_index()].wiring.stored = stored;
      for (Step& step : block.steps)
        step.name = join_text("conv", i + 1, step.name.empty() ? "" : "_", step.name);
    }
    std::ranges::move(block.steps, std::back_inserter(chain.steps));
  }
  return chain;
}

std::vector<Link> links_of(const Block& block) {
  std::vector<Link> links;
  for (int index = 0; index < block.size(); ++index) {
    const std::string_view prefix = link_name_of(block.steps[index]);
    if (index == 0 || prefix != link_name_of(block.steps[index - 1])) links.emplace_back();
    Link& link = links.back();
    Step& step = link.block.steps.emplace_back(block.steps[index]);
    if (step.wiring.input >= link.block.size()) {
      step.read_at(block.steps[index - step.wiring.input].buffers.output());
      link.offset = std::exchange(step.offset, 0);
    }
    if (prefix.empty()) continue;
    step.name.erase(0, prefix.size() + 1);
    if (step.name.empty()) link.stored = std::exchange(step.wiring.stored, true);
    if (link.block.makes_gate()) step.wiring.stored = true;
  }
  return links;
}

}  // namespace onnxfuse

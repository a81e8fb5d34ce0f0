#include "ops/chain.hpp"

#include <utility>

#include "core/error.hpp"

namespace onnxfuse {
namespace {

void check_link(const Block& before, const ConvProblem& reader, int64_t offset) {
  require(before.main_index() == before.size() - 1,
          "only a plain convolution, with its expansion or its shortcut, can come before another");
  const ConvProblem& maker = before.layer();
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

}  // namespace

Block chain_of(std::vector<Link> links) {
  require(links.size() <= kMostLinks, "a chain has over ", kMostLinks, " convolutions");
  require(links.front().offset == 0, "the first convolution of a chain has no offset");
  for (size_t i = 1; i < links.size(); ++i)
    check_link(links[i - 1].block, links[i].block.entry().layer, links[i].offset);
  Block chain;
  for (size_t i = 0; i < links.size(); ++i) {
    auto& [block, stored, offset] = links[i];
    if (i > 0) {
      Step& entry = block.entry();
      entry.wiring.input = int(&entry - block.steps.data()) + 1;
      entry.offset = offset, entry.buffers[Operand::kX] = nullptr;
      entry.layer.aligned &= offset * size_of(entry.layer.types.input) % 16 == 0;
    }
    if (i + 1 < links.size()) {
      block.steps.back().wiring.stored = stored;
      for (Step& step : block.steps)
        step.name = join_text("conv", i + 1, step.name.empty() ? "" : "_", step.name);
    }
    std::ranges::move(block.steps, std::back_inserter(chain.steps));
  }
  return chain;
}

std::vector<Link> links_of(const Block& block) {
  std::vector<Link> links(1);
  for (int index = 0; index < block.size(); ++index) {
    Link& link = links.back();
    Step& step = link.block.steps.emplace_back(block.steps[index]);
    if (step.wiring.input == link.block.size()) {
      step.read_at(block.steps[index - step.wiring.input].buffers.output());
      link.offset = std::exchange(step.offset, 0);
    }
    if (!step.name.starts_with("conv")) continue;
    const size_t end = step.name.find('_');
    step.name.erase(0, end == step.name.npos ? end : end + 1);
    if (!step.name.empty()) continue;
    link.stored = std::exchange(step.wiring.stored, true);
    links.emplace_back();
  }
  return links;
}

}  // namespace onnxfuse

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "ops/chain.hpp"

namespace onnxfuse {
namespace {

// A pool of the main step's result.
void add_pool(Block& block, const char* name, StepKind kind, const Axis (&axes)[3]) {
  ConvProblem layer = dense_like(block.layer(), block.layer().filters, block.layer().filters);
  layer.groups = layer.channels, layer.biased = false;
  if (const DataType type = block.layer().types.output; type == DataType::kUInt8)
    layer.types = {type, type, type};
  std::ranges::copy(axes, layer.axes);
  block.steps.push_back({name, {kind, block.size() - block.main_index()}, layer});
}

// Makes the step at `index` store its result at `address`, and its readers load it from there.
void cut_after(Block& block, int index, const void* address) {
  block.steps[index].buffers[Operand::kY] = address;
  for (int distance = 1; index + distance < block.size(); ++distance) {
    Step& step = block.steps[index + distance];
    if (step.wiring.input == distance) step.read_at(address);
    if (step.wiring.residual == distance)
      step.buffers[Operand::kZ] = address, step.wiring.residual = 0;
  }
}

// The step that reads, from outside, the input that leads to the step at `index`.
int entry_of(const Block& block, int index) {
  while (const int distance = block.steps[index].wiring.input) index -= distance;
  return index;
}

std::vector<Block> without_first_link(const Block& chain,
                                      const std::function<void*(size_t)>& scratch) {
  std::vector<Link> links = links_of(chain);
  Block first = std::move(links.front().block);
  links.erase(links.begin());
  const auto place = [&](int index) -> Step& {
    Step& step = first.steps[index];
    if (!chain.steps[index].has_place() && !step.buffers.output())
      step.buffers[Operand::kY] = scratch(extent_of(step.layer, Operand::kY).bytes());
    return step;
  };
  Step &maker = place(first.main_index()), &reader = links.front().block.entry();
  if (first.makes_gate())
    reader.buffers[Operand::kInputGate] = place(first.size() - 1).buffers.output();
  reader.offset = std::exchange(links.front().offset, 0);
  reader.read_at(maker.buffers.output());
  reader.offset = 0;
  return {std::move(first), chain_of(std::move(links))};
}

}  // namespace

void Step::read_at(const void* result) {
  const int64_t bytes = offset * size_of(layer.types.input);
  buffers[Operand::kX] = result ? static_cast<const char*>(result) - bytes : nullptr;
  wiring.input = 0;
}

Step& Block::entry() { return steps[entry_of(*this, main_index())]; }

int Block::main_index() const {
  int index = 0;
  while (!steps[index].name.empty()) ++index;
  return index;
}

const void*& Block::address(std::string_view step, Operand operand) {
  int index = int(std::ranges::find(steps, step, &Step::name) - steps.begin());
  require(index < size(), "the problem has no step '", step, "'");
  if (operand == Operand::kX) index = entry_of(*this, index);
  while (operand == Operand::kY && !steps[index].has_place()) ++index;
  return steps[index].buffers[operand];
}

bool Block::has_constant_weights() const {
  return std::ranges::all_of(steps, [](const Step& step) { return step.layer.constant_weights; });
}

double Block::flops() const {
  double total = 0;
  for (const auto& [name, wiring, p, buffers, offset] : steps) {
    const double pixels = p.transposed ? p.input_pixels() : p.output_pixels();
    if (wiring.kind == StepKind::kConv) total += 2 * pixels * extent_of(p, Operand::kW).elements;
  }
  return total;
}

double Block::bytes() const {
  double total = 0;
  for (const Step& step : steps) {
    const auto& [name, wiring, p, buffers, offset] = step;
    const double pixels = p.output_pixels();
    const bool reads_residual =
        p.epilogue.residual != Residual::kNone && !p.residual_broadcast && !wiring.residual;
    const int64_t made =
        wiring.input ? Overlap((&step - wiring.input)->layer, p, offset).size() : 0;
    total += std::min<double>(p.input_pixels(), pixels * p.taps()) * (p.channels - made) *
             size_of(p.types.input);
    if (wiring.kind == StepKind::kConv) total += extent_of(p, Operand::kW).bytes();
    total += reads_residual * pixels * p.filters * size_of(p.types.weights);
    total += wiring.stored * pixels * (p.filters - p.store.dropped) * size_of(p.types.output);
  }
  return total;
}

ConvProblem dense_like(const ConvProblem& other, int64_t channels, int64_t filters,
                       const Activation& activation) {
  const DataType type = other.types.weights;
  return {.types = {type, type, type},
          .allow_tf32 = other.allow_tf32,
          .constant_weights = other.constant_weights,
          .aligned = other.aligned,
          .batch = other.batch,
          .channels = channels,
          .filters = filters,
          .epilogue = {.first = activation}};
}

ConvProblem shortcut_like(const ConvProblem& main, int64_t channels) {
  ConvProblem layer = dense_like(main, channels, main.filters);
  layer.biased = main.types.is_quantized() && !main.quantization.summed;
  if (main.types.is_quantized()) {
    layer.types.input = DataType::kUInt8;
    layer.types.output = main.quantization.summed ? DataType::kInt32 : DataType::kUInt8;
    layer.quantization.output = main.quantization.residual;
  }
  return layer;
}

void add_expansion(Block& block, int64_t channels, const Activation& activation) {
  ConvProblem& main = block.steps[block.main_index()].layer;
  ConvProblem layer = dense_like(main, channels, main.channels, activation);
  for (int i = 0; i < 3; ++i) layer.axes[i].input = layer.axes[i].output = main.axes[i].input;
  std::swap(layer.input_gap, main.input_gap);
  block.steps[block.main_index()].wiring.input = block.main_index() + 1;
  block.steps.insert(block.steps.begin(), {"expand", {.stored = false}, layer});
}

void add_shortcut(Block& block, int64_t channels, const Axis (&axes)[3]) {
  const int index = block.main_index();
  Step& main = block.steps[index];
  ConvProblem layer = shortcut_like(main.layer, channels);
  std::ranges::copy(axes, layer.axes);
  main.layer.epilogue.residual = Residual::kAdd, main.wiring.residual = index + 1;
  block.steps.insert(block.steps.begin(), {"shortcut", {.stored = false}, layer});
}

void add_max_pool(Block& block, const Axis (&axes)[3]) {
  if (std::ranges::count(axes, Axis{}) == 3) return;
  block.steps[block.main_index()].wiring.stored = false;
  add_pool(block, "pool", StepKind::kMaxPool, axes);
}

void add_gate(Block& block, int64_t hidden, const Activation& first, const Activation& second) {
  const ConvProblem main = block.layer();
  Axis whole[3];
  for (int i = 0; i < 3; ++i) whole[i].input = whole[i].kernel = main.axes[i].output;
  block.steps.reserve(block.size() + kGateSteps);
  add_pool(block, "mean", StepKind::kMean, whole);
  block.steps.back().wiring.stored = false;
  block.steps.push_back(
      {"squeeze", {.input = 1, .stored = false}, dense_like(main, main.filters, hidden, first)});
  block.steps.push_back({"excite", {.input = 1}, dense_like(main, hidden, main.filters, second)});
}

void add_norm(Block& block, int64_t group_channels, const NormSettings& settings) {
  const ConvProblem& main = block.layer();
  // Its output is a pixel for each sample, with the scales and the shifts as channels.
  Step step{"norm", {StepKind::kNorm, 1}, dense_like(main, main.filters, 2 * main.filters)};
  ConvProblem& layer = step.layer;
  layer.types.output = DataType::kFloat32;
  layer.groups = main.filters / group_channels, layer.input_gap = main.output_gap;
  for (int i = 0; i < 3; ++i) layer.axes[i].input = layer.axes[i].kernel = main.axes[i].output;
  layer.norm = settings;
  block.steps.push_back(std::move(step));
}

void add_norm(Block& block, const NormStatistics& norm) {
  using enum Operand;
  const auto is_shared = [&](const SampleValues& given) {
    return given.values && !given.pitch && norm.batch > 1;
  };
  add_norm(block, norm.group_channels,
           {norm.epsilon, is_shared(norm.sample_scale), is_shared(norm.sample_shift)});
  ConvBuffers& buffers = block.steps.back().buffers;
  buffers[kScale] = norm.scale, buffers[kB] = norm.bias, buffers[kY] = norm.output;
  buffers[kSampleScale] = norm.sample_scale.values;
  buffers[kSampleShift] = norm.sample_shift.values;
}

std::vector<Block> take_apart(Block block, const std::function<void*(size_t)>& scratch) {
  if (is_chain(block)) return without_first_link(block, scratch);
  if (block.makes_norm()) {
    cut_after(block, block.size() - 2, block.main().buffers.output());
    Block norm(block.steps.back().layer, block.steps.back().buffers);
    norm.steps[0].wiring.kind = StepKind::kNorm;
    block.steps.pop_back();
    return {std::move(block), std::move(norm)};
  }
  const int alone = block.main_index() > 0 ? 1 : block.size();
  std::vector<Block> parts;
  parts.reserve(alone + 1);
  for (int index = 0; index < alone; ++index) {
    Step& step = block.steps[index];
    cut_after(block, index,
              step.wiring.stored ? step.buffers.output()
                                 : scratch(extent_of(step.layer, Operand::kY).bytes()));
    parts.emplace_back(step.layer, step.buffers).steps[0].wiring.kind = step.wiring.kind;
  }
  block.steps.erase(block.steps.begin(), block.steps.begin() + alone);
  if (block.size()) parts.push_back(std::move(block));
  return parts;
}

Pool max_pool_of(const Step& step) {
  Pool pool{step.layer.types.input, PoolMode::kMax, step.layer.batch, step.layer.channels};
  std::ranges::transform(step.layer.axes, pool.axes, [](const Axis& axis) {
    return PoolAxis{int(axis.input),  int(axis.output),   int(axis.kernel),
                    int(axis.stride), int(axis.dilation), int(axis.pad)};
  });
  pool.input = step.buffers.get(Operand::kX), pool.output = step.buffers.output();
  return pool;
}

NormStatistics statistics_of(const Step& step) {
  using enum Operand;
  const auto& [name, wiring, p, buffers, offset] = step;
  return {.type = p.types.input,
          .batch = p.batch,
          .area = p.input_area(),
          .channels = p.channels,
          .group_channels = p.group_channels(),
          .epsilon = p.norm.epsilon,
          .input = buffers.get(kX),
          .input_gap = p.input_gap,
          .scale = buffers.get<float>(kScale),
          .bias = buffers.get<float>(kB),
          .sample_scale = {buffers.get(kSampleScale), p.norm.shared_scale ? 0 : p.channels},
          .sample_shift = {buffers.get(kSampleShift), p.norm.shared_shift ? 0 : p.channels},
          .output = buffers.output<float>()};
}

GlobalPool mean_of(const Step& step) {
  const ConvProblem& p = step.layer;
  return {p.types.input,        PoolMode::kAverage, p.batch,
          p.input_area(),       p.channels,         step.buffers.get(Operand::kX),
          step.buffers.output()};
}

}  // namespace onnxfuse

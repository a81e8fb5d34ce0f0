#include "ops/block_text.hpp"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <map>
#include <optional>
#include <utility>

#include "core/error.hpp"
#include "ops/bytes/borders.hpp"
#include "ops/chain.hpp"

namespace onnxfuse {
namespace {

constexpr std::string_view kThen = " then ";

// What one run of fields holds. A count of 0, or plain axes, leaves its step out.
struct Fields : ConvProblem {
  std::optional<DataType> output_type;  // where it is not the weights'
  int64_t expand = 0, shortcut = 0, squeeze = 0, norm_group_channels = 0;
  Axis shortcut_axes[3], pool[3];
  Activation expand_activation, squeeze_activation, excite_activation;
  bool stored = false;  // these two are a Link's
  int64_t offset = 0;
};

// Calls visit(name, field) for every field, in the order of the text form.
template <class Problem, class Visit> void for_each_field(Problem& problem, Visit visit) {
  visit("type", problem.types.weights);
  visit("input_type", problem.types.input);
  visit("output_type", problem.output_type);
  visit("channels_first", problem.channels_first_input);
  visit("transposed", problem.transposed);
  visit("tf32", problem.allow_tf32);
  visit("constant", problem.constant_weights);
  visit("aligned", problem.aligned);
  visit("batch", problem.batch);
  visit("channels", problem.channels);
  visit("filters", problem.filters);
  visit("groups", problem.groups);
  visit("d", problem.axes[0]);
  visit("h", problem.axes[1]);
  visit("w", problem.axes[2]);
  visit("input_affine", problem.prologue.affine);
  visit("input_activation", problem.prologue.activation);
  visit("input_gate", problem.prologue.gate);
  visit("activation", problem.epilogue.first);
  visit("residual", problem.epilogue.residual);
  visit("broadcast", problem.residual_broadcast);
  visit("activation2", problem.epilogue.second);
  visit("affine", problem.epilogue.affine);
  visit("input_gap", problem.input_gap);
  visit("residual_gap", problem.residual_gap);
  visit("output_gap", problem.output_gap);
  visit("expand", problem.expand);
  visit("expand_activation", problem.expand_activation);
  visit("shortcut", problem.shortcut);
  visit("shortcut_d", problem.shortcut_axes[0]);
  visit("shortcut_h", problem.shortcut_axes[1]);
  visit("shortcut_w", problem.shortcut_axes[2]);
  visit("pool_d", problem.pool[0]);
  visit("pool_h", problem.pool[1]);
  visit("pool_w", problem.pool[2]);
  visit("squeeze", problem.squeeze);
  visit("squeeze_activation", problem.squeeze_activation);
  visit("excite_activation", problem.excite_activation);
  visit("input_norm", problem.prologue.norm);
  visit("pad_mode", problem.pad_mode);
  visit("dropped", problem.store.dropped);
  visit("shuffle", problem.store.shuffle);
  visit("channels_first_output", problem.store.channels_first);
  visit("norm", problem.norm_group_channels);
  visit("norm_epsilon", problem.norm.epsilon);
  visit("norm_shared_scale", problem.norm.shared_scale);
  visit("norm_shared_shift", problem.norm.shared_shift);
  visit("borders", problem.quantization.borders);
  visit("sum_bounds", problem.quantization.before);
  visit("activation_bounds", problem.quantization.after);
  visit("residual_grid", problem.quantization.residual);
  visit("output_grid", problem.quantization.output);
  visit("summed", problem.quantization.summed);
  visit("stored", problem.stored);
  visit("offset", problem.offset);
}

constexpr std::string_view kResiduals[] = {"None", "Add", "Mul"};
constexpr std::string_view kPadModes[] = {"zeros", "reflect", "edge"};

template <class Number> std::string written(Number value) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), +value).ptr};
}

std::string written(DataType type) { return name_of(type); }
std::string written(std::optional<DataType> type) { return type ? name_of(*type) : ""; }
std::string written(Residual residual) { return std::string(kResiduals[int(residual)]); }
std::string written(PadMode mode) { return std::string(kPadModes[int(mode)]); }

std::string written(const Grid& grid) { return written(grid.scale) + ':' + written(grid.zero); }
std::string written(const Clamp& clamp) { return written(clamp.low) + ':' + written(clamp.high); }

std::string written(const int64_t (&factors)[3]) {
  return written(factors[0]) + ':' + written(factors[1]) + ':' + written(factors[2]);
}

std::string written(const Axis& axis) {
  std::string text = written(axis.input);
  for (int64_t value : {axis.output, axis.kernel, axis.stride, axis.dilation, axis.pad})
    text += ':' + written(value);
  return text;
}

std::string written(const Activation& activation) {
  const ActivationInfo& info = kActivations[int(activation.kind)];
  std::string text(info.name);
  if (info.parameters > 0) text += ':' + written(activation.alpha);
  if (info.parameters > 1) text += ':' + written(activation.beta);
  return text;
}

// Removes and returns the text up to the next separator.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), part.size() + 1));
  return part;
}

template <class Number> void read(std::string_view& text, Number& value) {
  const std::string_view part = take(text, ':');
  decltype(+value) number{};
  const auto [end, error] = std::from_chars(part.data(), part.data() + part.size(), number);
  require(error == std::errc{} && end == part.data() + part.size(), "'", part, "' is no number");
  value = number;
}

// Reads the enumerator, among the first `count`, that `name` spells as the next part of the text.
template <class Enum, class Name>
void read_enum(std::string_view& text, Enum& value, size_t count, Name name) {
  const std::string_view part = take(text, ':');
  for (size_t i = 0; i < count; ++i)
    if (name(value = Enum(i)) == part) return;
  throw InvalidArgument(join_text("'", part, "' is not a known value"));
}

void read(std::string_view& text, DataType& type) {
  read_enum(text, type, kDataTypeCount, [](DataType t) { return name_of(t); });
}

void read(std::string_view& text, std::optional<DataType>& type) { read(text, type.emplace()); }

void read(std::string_view& text, Residual& residual) {
  read_enum(text, residual, std::size(kResiduals), [](Residual r) { return written(r); });
}

void read(std::string_view& text, PadMode& mode) {
  read_enum(text, mode, std::size(kPadModes), [](PadMode m) { return written(m); });
}

void read(std::string_view& text, Grid& grid) { read(text, grid.scale), read(text, grid.zero); }
void read(std::string_view& text, Clamp& clamp) { read(text, clamp.low), read(text, clamp.high); }

void read(std::string_view& text, int64_t (&factors)[3]) {
  for (int64_t& factor : factors) read(text, factor);
}

void read(std::string_view& text, Axis& axis) {
  for (int64_t* value :
       {&axis.input, &axis.output, &axis.kernel, &axis.stride, &axis.dilation, &axis.pad})
    read(text, *value);
}

void read(std::string_view& text, Activation& activation) {
  read_enum(text, activation.kind, std::size(kActivations),
            [](ActivationKind kind) { return kActivations[int(kind)].name; });
  const int parameters = kActivations[int(activation.kind)].parameters;
  if (parameters > 0) read(text, activation.alpha);
  if (parameters > 1) read(text, activation.beta);
}

void check_sizes(const ConvProblem& problem) {
  require(std::min({problem.batch, problem.channels, problem.filters, problem.groups}) > 0 &&
              problem.channels % problem.groups == 0 && problem.filters % problem.groups == 0,
          "the batch, channels and filters must be positive, the last two multiples of the groups");
  require(problem.types.is_valid(),
          "the input and the output must have the weights' type or float32, but u8 may go with "
          "f16, and i8 takes u8 and gives u8, f16 or i32");
  double inputs = double(problem.batch) * problem.channels;
  double outputs = double(problem.batch) * problem.filters;
  double weights = double(problem.filters) * problem.group_channels();
  for (const Axis& axis : problem.axes) {
    require(std::min({axis.input, axis.output, axis.kernel, axis.stride, axis.dilation}) > 0 &&
                std::max({axis.stride, axis.dilation, axis.pad}) <= INT32_MAX && axis.pad >= 0,
            "the axis ", written(axis), " is out of range");
    inputs *= axis.input, outputs *= axis.output, weights *= axis.kernel;
  }
  require(std::max({inputs, outputs, weights}) < 1e12, "a tensor has over 10^12 elements");
}

void check_steps(const Fields& problem) {
  const bool pools = std::ranges::count(problem.pool, Axis{}) < 3;
  for (const int64_t count : {problem.input_gap, problem.residual_gap, problem.output_gap,
                              problem.expand, problem.shortcut, problem.squeeze})
    require(count >= 0 && count < 1 << 20, "the channel count ", count, " is out of range");
  require(!(problem.input_gap && problem.channels_first_input) &&
              !(problem.residual_gap && problem.residual_broadcast),
          "a range of channels cannot be channels-first or broadcast");
  require(!(pools || problem.squeeze) || problem.output_gap == 0,
          "a pool or a gate cannot follow a range of channels");
  require(!problem.shortcut || (problem.epilogue.residual == Residual::kNone &&
                                !problem.residual_broadcast && !problem.residual_gap),
          "a shortcut takes the place of the residual");
  for (int i = 0; i < 3; ++i) {
    const Axis &side = problem.shortcut_axes[i], &pool = problem.pool[i];
    const int64_t size = problem.axes[i].output;
    require(
        !problem.shortcut || (std::min(side.input, side.stride) > 0 && side.input <= INT32_MAX &&
                              side == Axis{side.input, size, 1, side.stride} &&
                              (side.input - 1) / side.stride + 1 == size),
        "the shortcut's axis ", written(side), " does not fit the output");
    require(!pools || (pool.input == size && pool.pad >= 0 && pool.output <= size + pool.pad &&
                       std::min({pool.output, pool.kernel, pool.stride, pool.dilation}) > 0 &&
                       std::max({pool.kernel, pool.stride, pool.dilation, pool.pad}) < 1 << 12),
            "the pool's axis ", written(pool), " does not fit the output");
  }
}

void check_input(const ConvProblem& problem) {
  require(!problem.prologue.norm || !problem.prologue.affine,
          "a norm takes the place of the input's scale and shift");
  require(problem.prologue.activation.kind != ActivationKind::kPRelu,
          "the input's activation cannot be PRelu");
  if (problem.pad_mode != PadMode::kReflect) return;
  require(!problem.transposed, "a transposed convolution cannot reflect its input");
  for (int i = 0; i < 3; ++i)
    require(std::max(problem.margins(i).before, problem.margins(i).after) < problem.axes[i].input,
            "the axis ", written(problem.axes[i]), " is too short to reflect");
}

void check_output(const Fields& problem) {
  const Store& store = problem.store;
  require(store.dropped >= 0 && store.dropped < problem.filters, "cannot drop ", store.dropped,
          " of ", problem.filters, " filters");
  require(std::ranges::min(store.shuffle) > 0 && std::ranges::max(store.shuffle) < 1 << 20 &&
              (problem.filters - store.dropped) % store.phases() == 0,
          "the shuffle ", written(store.shuffle), " does not divide the stored filters");
  require(!store.channels_first || !problem.output_gap,
          "a range of channels cannot be channels-first");
  const bool has_reader = std::ranges::count(problem.pool, Axis{}) < 3 || problem.squeeze;
  const int64_t group = problem.norm_group_channels;
  require(store == Store{} || !(has_reader || group),
          "a pool, a gate or a norm needs a result that is stored as it is");
  require(!group || (group > 0 && problem.filters % group == 0 && !has_reader),
          "a norm's groups must divide the filters, and it cannot go with a pool or a gate");
  require(std::isfinite(problem.norm.epsilon) && problem.norm.epsilon >= 0 &&
              (group || problem.norm == NormSettings{}),
          "a norm's settings need a norm, and an epsilon that is finite and not negative");
  for (const Activation& activation :
       {problem.expand_activation, problem.squeeze_activation, problem.excite_activation})
    require(!activation.is_snake(), "only the main step's activations can be Snake");
}

void check_quantization(const Fields& problem) {
  const auto& [residual, output, before, after, borders, summed] = problem.quantization;
  require(residual.is_valid() && output.is_valid() && before.low <= before.high &&
              after.low <= after.high,
          "a grid or a pair of bounds is out of range");
  const bool has_bytes = problem.types.output == DataType::kUInt8;
  require(
      !has_bytes || (problem.store == Store{} && !problem.squeeze && !problem.norm_group_channels),
      "an output of bytes takes no store, gate or norm");
  if (!problem.types.is_quantized())
    return require(
        problem.quantization == Quantization{.output = has_bytes ? output : Grid{}},
        "only i8 has borders, bounds, a residual_grid and summed, and only u8 an output_grid");
  require(!borders || has_border_rows(problem), "with borders, no pad may exceed half the window");
  require(!summed || problem.shortcut || problem.epilogue.residual == Residual::kAdd,
          "only a shortcut or an added residual can be summed");
  require(problem.types.output != DataType::kInt32 ||
              (problem.epilogue == Epilogue{} && before == Clamp{} && after == Clamp{}),
          "an output of i32 takes no epilogue");
  require(!problem.expand && !problem.squeeze && !problem.norm_group_channels &&
              std::ranges::count(problem.pool, Axis{}) == 3,
          "i8 takes no other step than a shortcut");
}

// What a step takes from an earlier one must be that one's result as it is.
void check_steps_fit(const Block& block) {
  for (const Step& step : block.steps) {
    const ConvProblem &reader = step.layer, &maker = (&step - step.wiring.input)->layer;
    if (!step.wiring.input) continue;
    require(maker.types.output == reader.types.input && !reader.channels_first_input,
            "a step needs a channels-last input of the type that the step before it makes");
    require(maker.batch == reader.batch && maker.filters == reader.channels &&
                maker.store == Store{} &&
                (step.wiring.kind == StepKind::kNorm || !(maker.output_gap || reader.input_gap)) &&
                std::ranges::equal(maker.axes, reader.axes, {}, &Axis::output, &Axis::input),
            "a step's input does not have the shape that the step before it makes");
  }
}

std::string written(const Fields& fields) {
  static const auto defaults = [] {
    std::map<std::string_view, std::string> values;
    const Fields plain;
    for_each_field(plain, [&](auto name, const auto& field) { values[name] = written(field); });
    return values;
  }();
  std::string text;
  for_each_field(fields, [&](std::string_view name, const auto& field) {
    if (const std::string value = written(field); value != defaults.at(name))
      text.append(text.empty() ? "" : " ").append(name).append("=").append(value);
  });
  return text.empty() ? "batch=1" : text;
}

Link read_fields(std::string_view text) {
  Fields fields;
  while (!text.empty()) {
    std::string_view value = take(text, ' ');
    const std::string_view key = take(value, '=');
    bool known = false;
    for_each_field(fields, [&](std::string_view name, auto& field) {
      if (name == key) read(value, field), known = true;
    });
    require(known && value.empty(), "the problem's field '", key, "' is unknown or malformed");
  }
  fields.types.output = fields.output_type.value_or(fields.types.weights);
  check_sizes(fields);
  check_steps(fields);
  check_input(fields);
  check_output(fields);
  check_quantization(fields);
  const NormSettings settings = std::exchange(fields.norm, {});
  Block block(fields);
  if (fields.shortcut) add_shortcut(block, fields.shortcut, fields.shortcut_axes);
  if (fields.expand) add_expansion(block, fields.expand, fields.expand_activation);
  add_max_pool(block, fields.pool);
  if (fields.squeeze)
    add_gate(block, fields.squeeze, fields.squeeze_activation, fields.excite_activation);
  if (fields.norm_group_channels) add_norm(block, fields.norm_group_channels, settings);
  check_steps_fit(block);
  return {std::move(block), fields.stored, fields.offset};
}

Fields fields_of(const Block& block) {
  Fields fields{block.layer()};
  if (fields.types.output != fields.types.weights) fields.output_type = fields.types.output;
  for (const auto& [name, wiring, layer, buffers, offset] : block.steps) {
    fields.aligned &= layer.aligned || name == "norm";  // whose operands are read one by one
    if (name == "norm") {
      fields.norm_group_channels = layer.group_channels(), fields.norm = layer.norm;
    } else if (name == "expand") {
      fields.expand = layer.channels, fields.expand_activation = layer.epilogue.first;
      fields.input_gap = layer.input_gap;
    } else if (name == "shortcut") {
      fields.shortcut = layer.channels, fields.epilogue.residual = Residual::kNone;
      std::ranges::copy(layer.axes, fields.shortcut_axes);
    } else if (name == "pool") {
      std::ranges::copy(layer.axes, fields.pool);
    } else if (name == "squeeze") {
      fields.squeeze = layer.filters, fields.squeeze_activation = layer.epilogue.first;
    } else if (name == "excite") {
      fields.excite_activation = layer.epilogue.first;
    }
  }
  return fields;
}

}  // namespace

std::string to_text(const Block& block) {
  const std::vector<Link> links = links_of(block);
  std::string text;
  for (const Link& link : links) {
    const bool is_last = &link == &links.back();
    Fields fields = fields_of(link.block);
    fields.stored = link.stored && !is_last, fields.offset = link.offset;
    text.append(written(fields)).append(is_last ? "" : kThen);
  }
  return text;
}

Block block_from_text(std::string_view text) {
  std::vector<Link> links;
  for (size_t end; (end = text.find(kThen)) != text.npos; text.remove_prefix(end + kThen.size()))
    links.push_back(read_fields(text.substr(0, end)));
  links.push_back(read_fields(text));
  return chain_of(std::move(links));
}

}  // namespace onnxfuse

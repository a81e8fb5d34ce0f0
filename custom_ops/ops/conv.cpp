#include "ops/conv.hpp"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <map>

#include "core/error.hpp"

namespace onnxfuse {
namespace {

// Calls visit(name, field) for every field, in the order of the text form.
template <class Problem, class Visit> void for_each_field(Problem& problem, Visit visit) {
  visit("type", problem.type);
  visit("input_type", problem.input_type);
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
  visit("expand", problem.expansion.channels);
  visit("expand_activation", problem.expansion.activation);
  visit("shortcut", problem.shortcut.channels);
  visit("shortcut_d", problem.shortcut.axes[0]);
  visit("shortcut_h", problem.shortcut.axes[1]);
  visit("shortcut_w", problem.shortcut.axes[2]);
  visit("pool_d", problem.pool[0]);
  visit("pool_h", problem.pool[1]);
  visit("pool_w", problem.pool[2]);
  visit("squeeze", problem.excitation.hidden);
  visit("squeeze_activation", problem.excitation.first);
  visit("excite_activation", problem.excitation.second);
}

constexpr std::string_view kResiduals[] = {"None", "Add", "Mul"};

template <class Number> std::string written(Number value) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), +value).ptr};
}

std::string written(DataType type) { return name_of(type); }
std::string written(Residual residual) { return std::string(kResiduals[int(residual)]); }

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

void read(std::string_view& text, DataType& type) { read_enum(text, type, 3, name_of); }

void read(std::string_view& text, Residual& residual) {
  read_enum(text, residual, std::size(kResiduals), [](Residual r) { return written(r); });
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
  require(problem.input_type == problem.type || problem.input_type == DataType::kFloat32,
          "the input must have the weights' type or float32");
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

void check_stages(const ConvProblem& problem) {
  for (const int64_t count :
       {problem.input_gap, problem.residual_gap, problem.output_gap, problem.expansion.channels,
        problem.shortcut.channels, problem.excitation.hidden})
    require(count >= 0 && count < 1 << 20, "the channel count ", count, " is out of range");
  require(!(problem.input_gap && problem.channels_first_input) &&
              !(problem.residual_gap && problem.residual_broadcast),
          "a range of channels cannot be channels-first or broadcast");
  require(!(problem.stages() & (kMaxPool | kExcitation)) || problem.output_gap == 0,
          "a pool or a gate cannot follow a range of channels");
  require(!problem.expansion.channels ||
              (problem.input_type == problem.type && !problem.channels_first_input),
          "an expansion needs a channels-last input of the weights' type");
  for (int i = 0; i < 3; ++i) {
    const Axis &side = problem.shortcut.axes[i], &pool = problem.pool[i];
    const int64_t size = problem.axes[i].output;
    require(!problem.shortcut.channels ||
                (std::min(side.input, side.stride) > 0 && side.input <= INT32_MAX &&
                 side == Axis{side.input, size, 1, side.stride} &&
                 (side.input - 1) / side.stride + 1 == size),
            "the shortcut's axis ", written(side), " does not fit the output");
    require(!(problem.stages() & kMaxPool) ||
                (pool.input == size && pool.pad >= 0 && pool.output <= size + pool.pad &&
                 std::min({pool.output, pool.kernel, pool.stride, pool.dilation}) > 0 &&
                 std::max({pool.kernel, pool.stride, pool.dilation, pool.pad}) < 1 << 12),
            "the pool's axis ", written(pool), " does not fit the output");
  }
}

}  // namespace

bool ConvProblem::has_32_bit_indices() const {
  constexpr int64_t kLimit = int64_t{1} << 30;  // leaves room for rounding up to whole tiles
  for (const Axis& axis : axes)
    if (double(axis.output) * axis.stride + double(axis.kernel) * axis.dilation + axis.pad > kLimit)
      return false;
  return std::max({input_pixels(), output_pixels(), shortcut_pixels(), input_pitch(),
                   residual_pitch(), output_pitch(), filters * taps() * group_channels(),
                   filters * shortcut.channels, output_pixels() * filters / 64}) < kLimit;
}

double ConvProblem::flops() const {
  const double pixels = transposed ? input_pixels() : output_pixels();
  return 2 * (pixels * filters * (taps() * group_channels() + shortcut.channels) +
              double(input_pixels()) * channels * expansion.channels +
              2.0 * batch * filters * excitation.hidden);
}

double ConvProblem::bytes() const {
  const bool whole_residual = epilogue.residual != Residual::kNone && !residual_broadcast;
  const double pixels = output_pixels();
  const double inputs =
      std::min<double>(input_pixels(), pixels * taps()) * (input_pitch() - input_gap);
  const double weights =
      double(filters) * (taps() * group_channels() + shortcut.channels + 2 * excitation.hidden) +
      double(channels) * expansion.channels;
  const double others =
      (stored_pixels() + (whole_residual ? pixels : 0)) * filters + pixels * shortcut.channels;
  return inputs * size_of(input_type) + (weights + others) * size_of(type);
}

std::string to_text(const ConvProblem& problem) {
  static const auto defaults = [] {
    std::map<std::string_view, std::string> values;
    const ConvProblem plain;
    for_each_field(plain, [&](auto name, const auto& field) { values[name] = written(field); });
    return values;
  }();
  std::string text;
  for_each_field(problem, [&](std::string_view name, const auto& field) {
    if (const std::string value = written(field); value != defaults.at(name))
      text.append(text.empty() ? "" : " ").append(name).append("=").append(value);
  });
  return text.empty() ? "batch=1" : text;
}

ConvProblem problem_from_text(std::string_view text) {
  ConvProblem problem;
  while (!text.empty()) {
    std::string_view value = take(text, ' ');
    const std::string_view key = take(value, '=');
    bool known = false;
    for_each_field(problem, [&](std::string_view name, auto& field) {
      if (name == key) read(value, field), known = true;
    });
    require(known && value.empty(), "the problem's field '", key, "' is unknown or malformed");
  }
  check_sizes(problem);
  check_stages(problem);
  return problem;
}

}  // namespace onnxfuse

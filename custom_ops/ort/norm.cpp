#include "ort/norm.hpp"

#include <cmath>

#include "core/error.hpp"
#include "ort/epilogue.hpp"

namespace onnxfuse::ort {
namespace {

struct Names {
  const char *group_channels, *epsilon;
  std::string_view scale, bias, sample_scale, sample_shift;
};

// Indexed by NormOutput::Owner.
constexpr Names kNames[] = {
    {"group_channels", "epsilon", "scale", "bias", "sample_scale", "sample_shift"},
    {"norm_group_channels", "norm_epsilon", "norm_scale", "norm_bias", "norm_sample_scale",
     "norm_sample_shift"}};

Shape norm_shape(const Shape& x) { return Shape(std::array<int64_t, 3>{x[0], 2, x.channels()}); }

SampleValues sample_input(Call& call, std::string_view name, const Shape& x, DataType type) {
  const Tensor values = call.optional_input(name);
  if (!values) return {};
  values.require_type(type), values.require_rank(2, kMaxRank);
  const Shape& shape = values.shape;
  const FullShape sizes = shape.full();
  require(
      (sizes[0] == 1 || sizes[0] == x[0]) && sizes == FullShape{sizes[0], 1, 1, 1, x.channels()},
      name, " has shape ", shape, ", but must have 1 row or ", x[0], ", of ", x.channels(),
      " channels each");
  return {values.data, sizes[0] == 1 ? 0 : x.channels()};
}

}  // namespace

float read_epsilon(const Node& node, const char* name) {
  const float epsilon = node.real(name).value_or(1e-5f);
  require(std::isfinite(epsilon) && epsilon >= 0, "attribute ", name, " is ", epsilon,
          ", but must be finite and not negative");
  return epsilon;
}

const float* norm_input(Call& call, const Shape& x) {
  const Tensor norm = call.optional_input("input_norm");
  if (!norm) return nullptr;
  norm.require_type(DataType::kFloat32);
  require(norm.shape == norm_shape(x), "input_norm has shape ", norm.shape, ", but must be ",
          norm_shape(x));
  return static_cast<const float*>(norm.data);
}

NormOutput::NormOutput(const Node& node, Owner owner) : owner_(owner) {
  const Names& names = kNames[owner];
  group_channels_ = node.integer(names.group_channels);
  epsilon_ = read_epsilon(node, names.epsilon);
  if (is_set())
    require(*group_channels_ >= 1, "attribute ", names.group_channels, " is ", *group_channels_,
            ", but must be at least 1");
  else
    require(owner == kConvolution && node.output_count() < 2 && !node.is_set(names.epsilon),
            "attribute ", names.group_channels, " is missing");
}

std::optional<NormStatistics> NormOutput::open(Call& call, const Shape& x, DataType type) const {
  const Names& names = kNames[owner_];
  if (!is_set()) {
    for (const auto name : {names.scale, names.bias, names.sample_scale, names.sample_shift})
      require(!call.has_input(name), "input ", name, " needs the attribute ", names.group_channels);
    return {};
  }
  const int64_t channels = x.channels();
  require(channels % *group_channels_ == 0, "attribute ", names.group_channels, " is ",
          *group_channels_, ", which does not divide the ", channels, " channels of ", x);
  NormStatistics norm{.type = type,
                      .batch = x[0],
                      .channels = channels,
                      .group_channels = *group_channels_,
                      .epsilon = epsilon_,
                      .scale = channel_input(call, names.scale, channels),
                      .bias = channel_input(call, names.bias, channels),
                      .sample_scale = sample_input(call, names.sample_scale, x, type),
                      .sample_shift = sample_input(call, names.sample_shift, x, type)};
  norm.output = static_cast<float*>(call.output(owner_, norm_shape(x), DataType::kFloat32));
  if (!norm.output || norm.batch == 0 || channels == 0) return {};
  norm.area = x.elements() / (norm.batch * channels);
  require(norm.area > 0, "a norm needs at least one pixel, but its tensor has shape ", x);
  return norm;
}

void launch_statistics(Call& call, NormStatistics norm) {
  const Scratch workspace = call.scratch(call.device() ? workspace_bytes(norm, *call.device()) : 0);
  norm.workspace = workspace.get();
  call.launch_step(norm, 3.0 * norm.batch * norm.area * norm.channels, norm.bytes());
}

}  // namespace onnxfuse::ort

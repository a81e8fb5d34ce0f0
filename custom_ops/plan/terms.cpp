#include "plan/terms.hpp"

#include <map>

namespace onnxfuse::cost {
namespace {

std::vector<TermInfo>& declared() {
  static std::vector<TermInfo> list;
  return list;
}

std::vector<double> values_from(const std::map<std::string_view, double>& table) {
  std::vector<double> values;
  for (const auto& [name, start] : terms())
    values.push_back(table.contains(name) ? table.at(name) : start);
  return values;
}

}  // namespace

Term Model::operator()(const char* term, double start) const {
  declared().push_back({std::string(name) + '.' + term, start});
  return Term(declared().size() - 1);
}

const std::vector<TermInfo>& terms() { return declared(); }

std::span<const double> fitted_values(Family family) {
  // Indexed by Family.
  static const std::vector<double> values[] = {
      values_from({
#include "plan/tables/sm80.inc"
      }),
      values_from({
#include "plan/tables/sm90.inc"
      }),
  };
  return values[int(family)];
}

}  // namespace onnxfuse::cost

#include "plan/terms.hpp"

#include <map>

namespace onnxfuse::cost {
namespace {

std::vector<TermInfo>& declared() {
  static std::vector<TermInfo> list;
  return list;
}

using Table = std::map<std::string_view, double>;

std::vector<double> values_from(Table table, Table fallback = {}) {
  table.merge(fallback);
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
  static const Table sm75 = {
#include "plan/tables/sm75.inc"
  };
  static const Table sm80 = {
#include "plan/tables/sm80.inc"
  };
  static const Table sm90 = {
#include "plan/tables/sm90.inc"
  };
  // Indexed by Family.
  static const std::vector<double> values[] = {values_from(sm75, sm80), values_from(sm80),
                                               values_from(sm90)};
  return values[int(family)];
}

}  // namespace onnxfuse::cost

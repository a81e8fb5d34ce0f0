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

std::span<const double> fitted_values(Family family, bool quantized) {
  // Both are indexed by Family, and then by `quantized`.
  static const Table tables[][2] = {{{
#include "plan/tables/sm75.inc"
                                     },
                                     {
#include "plan/tables/sm75_int8.inc"
                                     }},
                                    {{
#include "plan/tables/sm80.inc"
                                     },
                                     {
#include "plan/tables/sm80_int8.inc"
                                     }},
                                    {{
#include "plan/tables/sm90.inc"
                                     },
                                     {
#include "plan/tables/sm90_int8.inc"
                                     }}};
  static const auto& [sm75, sm80, sm90] = tables;
  static const std::vector<double> values[][2] = {
      {values_from(sm75[0], sm80[0]), values_from(sm75[1], sm80[1])},
      {values_from(sm80[0]), values_from(sm80[1])},
      {values_from(sm90[0]), values_from(sm90[1])}};
  return values[int(family)][quantized];
}

}  // namespace onnxfuse::cost

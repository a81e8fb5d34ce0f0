// The cost models' coefficients. Each is declared beside its formula, with a name and the value
// that a fit starts from. The fitted values are in tables/, two files for each family.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/family.hpp"

namespace onnxfuse::cost {

// A position in terms(), and in every list of values.
enum class Term : int {};

struct TermInfo {
  std::string name;  // "model.term"
  double start;      // positive
};

// Declares the terms of one model. Call it at namespace scope only.
struct Model {
  const char* name;
  Term operator()(const char* term, double start) const;
};

const std::vector<TermInfo>& terms();

// A term that the family's table lacks has its start value, or on Turing its value on Ampere.
// 8-bit layers share the formulas, and have tables of their own.
std::span<const double> fitted_values(Family family, bool quantized = false);

}  // namespace onnxfuse::cost

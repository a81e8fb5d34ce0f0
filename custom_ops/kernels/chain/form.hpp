// Which of a chain's links are the head, the body and the tail of layers.hpp.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/chain/layers.hpp"
#include "plan/kernel.hpp"
#include "plan/terms.hpp"

namespace onnxfuse::chain {

// Some neighbouring terms of a 1x1 convolution's sum.
struct Terms {
  ConvProblem layer;  // with only their channels
  const void* input;  // null for those that the layer before makes
  const void* weights;
  int64_t filter_length;  // elements from one filter's weights to the next

  int pieces() const { return int(ceil_div<int64_t>(layer.channels, kPiece)); }
};

// Those of a step's channels from `begin` up to `end`.
Terms terms_of(const Step& step, int64_t begin, int64_t end);

struct Role {
  Step step;  // from whole_sum()
  bool stored;
  std::optional<Terms> near;
  std::vector<Terms> far;
};

struct Form {
  std::optional<Role> head, tail;
  Role body;
  Layers layers;

  // The step whose rows the tiles are cut from.
  const Step& walked() const { return head ? head->step : body.step; }
  // With the margin that a whole tail's sums start from, and those after the last piece.
  int factor_pieces() const {
    return layers.tail.first_factors +
           std::max(layers.tail.pieces + layers.shortcut.pieces + 1, kMostColumns / kPiece);
  }
  // Those of the head's result, and of the body's, that the next layer multiplies.
  int near_body_pieces() const { return passed_on(layers.head); }
  int near_tail_pieces() const { return passed_on(layers.body); }
  int body_steps() const { return layers.body.pieces * (layers.held_pieces + near_body_pieces()); }
  int tail_steps() const { return near_tail_pieces() + layers.far_tail_pieces; }

 private:
  static int passed_on(const Layer& layer) {
    return ceil_div(layer.end_read, kPiece) - layer.first_read / kPiece;
  }
};

// The lists of steps that may have a Form.
std::vector<Pattern> patterns_of(DataType type);

// Nothing unless the block is a chain for the kernel of the widths `own`, among those `compiled`.
std::optional<Form> form_of(const Block& block, std::span<const Widths> compiled, Widths own);

std::string name_of(const char* family, DataType type, int rows, Widths widths, bool halo);

// What the epilogues do for each pixel, in units of one plain sum's work.
struct SumTerms {
  cost::Term curved, residual, stored, shortcut;  // the last where that is a sum of its own
};
double epilogue_work(const Form& form, const SumTerms& terms, const Pricing& price);

}  // namespace onnxfuse::chain

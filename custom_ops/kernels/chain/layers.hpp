// A chain of dense convolutions, as the parameters that its kernels have in common.
//
// A warp takes 16 pixels through every layer. The head has any window, and makes all its filters
// at once. The body is 1x1, and makes a piece of its filters at a time. The tail is 1x1 too, and
// adds each piece to its sums as it comes, so the body's result is never whole on the chip.
#pragma once

#include "kernels/epilogue/byte_stage.hpp"

namespace onnxfuse::chain {

inline constexpr int kPiece = 64;  // channels
inline constexpr int kWarpRows = 16;
inline constexpr int kMostColumns = 256, kMostHeldPieces = 8;
inline constexpr int kMostBodySteps = kMostHeldPieces + kMostColumns / kPiece;

// The most filters of a compiled kernel's head and tail. A chain runs on its family's first that
// holds both.
struct Widths {
  int head, tail;
  bool operator==(const Widths&) const = default;
};

// Of a piece's biases, and in int8 its scales.
constexpr int factor_bytes(int element_bytes) { return kPiece * (element_bytes == 1 ? 8 : 4); }

struct Layer {
  OutputStage out;
  ByteStage bytes;
  int pieces;  // 0 for a layer that the chain lacks
  int first_factors;
  int stored, loads;         // the latter a residual
  int first_read, end_read;  // the filters that the next layer reads

  ONNXFUSE_PORTABLE bool passes_on(int piece) const {
    return piece * kPiece < end_read && (piece + 1) * kPiece > first_read;
  }
};

// A far piece is one of a layer's input or shortcut that comes from memory. The body's are held in
// shared memory for all its filters.
struct Layers {
  Layer head, body, tail;
  Layer shortcut;                    // the body's, where it is a sum of its own
  int held_pieces, shortcut_pieces;  // the latter are the first of the former
  int far_tail_pieces;
  int constant_weights;
};

}  // namespace onnxfuse::chain

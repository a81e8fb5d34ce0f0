// One warp's 16 pixels on their way through a chain. The products are each family's own.
#pragma once

#include "kernels/chain/layers.hpp"
#include "kernels/device/swizzle.hpp"
#include "kernels/gemm/pipeline/tile.cuh"

namespace onnxfuse::chain {

using sm80_gemm::shared_at;

template <class T> using Piece = Accumulator<T, 1, kPiece>;
template <class T> constexpr int kPieceBytes = kPiece * sizeof(T);  // of one pixel
template <class T> constexpr int kProducts = kPieceBytes<T> / 32;
template <class T> using Operands = uint32_t[kProducts<T>][4];  // a piece, as an input

template <class T, Repertoire kKnows = knows::kAll> struct Rows {
  static constexpr bool kBytes = sizeof(T) == 1;
  static constexpr int kChunks = Piece<T>::kChunks, kRuns = 2 * kChunks;
  static constexpr int kFactorUnits = factor_bytes(sizeof(T)) / 16;
  static constexpr int kSlotBytes = kWarpRows * kPieceBytes<T>;
  using Runs = uint4[kRuns];  // a finished piece; run i is chunk i / 2 of row i % 2
  using Factors = quantized::SharedFactors<Piece<T>>;

  const Layers& p;
  int pixels[2];

  // The factors are the block's. A warp's slots hold a piece of the residual, and then of
  // the result. Both are offsets in shared memory.
  __device__ __forceinline__ Rows(const Layers& p, int factors, int slots, int warp)
      : p(p), factors_(factors) {
    const int first = slots + warp * kSlotBytes;
    own_slot_ = opaque(first + slot_of(lane()) * 16);
    turned_row_ =
        opaque(first + (lane() / 8 % 2 * 32 + slot_of(lane() % 8 * 4 + lane() / 16)) * 16);
  }

  // Starts this warp's share of the copies of every layer's factors.
  __device__ __forceinline__ void fetch_factors(int warp, int warps) const {
    const auto fetch = [&](const Layer& layer) {
#pragma unroll 1
      for (int piece = warp; piece < layer.pieces; piece += warps) {
        const int filter = piece * kPiece + lane() * 4;
        if constexpr (kBytes)
          factors_of(layer, piece).fetch(layer.bytes, piece * kPiece, layer.out.filters);
        else if (lane() < kFactorUnits)
          copy_or_clear_common(factors_of(layer, piece).table + lane(), layer.out.bias + filter,
                               layer.out.bias && filter < layer.out.filters);
      }
    };
    fetch(p.head), fetch(p.body), fetch(p.tail);
    if constexpr (kBytes) fetch(p.shortcut);
  }

  // The same warp finishes them, once they have landed.
  __device__ __forceinline__ void settle_factors(int warp, int warps) const {
    if constexpr (kBytes) {
      const auto settle = [&](const Layer& layer) {
#pragma unroll 1
        for (int piece = warp; piece < layer.pieces; piece += warps)
          factors_of(layer, piece).settle(layer.bytes);
      };
      settle(p.head), settle(p.body), settle(p.tail), settle(p.shortcut);
    }
  }

  // Brings whole rows of a residual into L2, from where each piece is then quick to copy.
  __device__ __forceinline__ void prefetch(const Layer& layer) const {
    if (!layer.loads) return;
    const int pixel = lane() % 2 ? pixels[1] : pixels[0];
    const T* const row =
        static_cast<const T*>(layer.out.residual) + int64_t{pixel} * layer.out.residual_pitch;
    constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
    for (int first = 0; first < layer.out.filters; first += 2 * kLine)
      if (const int at = first + lane() % 4 / 2 * kLine; at < layer.out.filters && pixel >= 0)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + at));
  }

  // Starts to copy a piece of the residual to the slots.
  __device__ __forceinline__ void request(const Layer& layer, int piece) const {
    if (!layer.loads || piece >= layer.pieces) return;
    CopyBatch<kRuns> batch;
    each_run(layer, piece, layer.out.residual, layer.out.residual_pitch,
             [&](int i, char* from, bool exists) {
               batch.start(i, {own_slots() + i * 32, from, exists});
             });
#pragma unroll
    for (int i = 0; i < kRuns; ++i) batch.land(i, own_slots() + i * 32);
    commit_copies();
  }

  // At the start of a tile.
  __device__ __forceinline__ void request_first() const {
    if (p.head.loads)
      request(p.head, 0);
    else
      request(p.body, 0);
    prefetch(p.head), prefetch(p.body), prefetch(p.tail);
  }

  // Sums from a piece's first filter on. Those past the layer's last piece mean nothing.
  template <int kColumns>
  __device__ __forceinline__ void start(Accumulator<T, 1, kColumns>& sums, const Layer& layer,
                                        int piece = 0) const {
    uint4* const biases = factors_of(layer, piece).table;
    __builtin_assume(biases != nullptr);
    if constexpr (kBytes)
      quantized::SharedFactors<Accumulator<T, 1, kColumns>>{biases}.start(sums);
    else
      sums.start(0, kColumns, biases);
  }

  template <bool kStraight = false>
  __device__ __forceinline__ void finish(Piece<T>& sums, const Layer& layer, int piece,
                                         Runs& runs) const {
    if constexpr (kBytes) {
      await_copies<0>(layer.loads);
      sums.pixels[0] = pixels[0], sums.pixels[1] = pixels[1];
      sums.first_filter = filter_of(piece, 0), sums.end_filter = layer.out.filters;
      quantized::finish<kStraight, kKnows>(sums, layer.out, layer.bytes, factors_of(layer, piece),
                                           own_slots(), [&](const auto& results) {
                                             if (results.has(ByteStage::kHalves))
                                               results.store_halves(layer.out);
#pragma unroll
                                             for (int row = 0; row < 2; ++row) {
                                               const auto [w] = results.bytes_of(row);
                                               runs[row] = {w[0], w[1], w[2], w[3]};
                                             }
                                           });
    } else {
      typename Piece<T>::Words words;
      const auto* const residual = own_slots();
      __builtin_assume(residual != nullptr);
      sums.template finish_common<kKnows>(layer.out, layer.loads ? residual : nullptr, words);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) runs[i] = Piece<T>::run_of(words, i % 2, i / 2);
    }
  }

  __device__ __forceinline__ void keep_shortcut(Piece<T>& sums, int piece) const {
    quantized::keep_shortcut(sums, p.shortcut.bytes, factors_of(p.shortcut, piece), own_slots());
    start(sums, p.body, piece);
  }

  __device__ __forceinline__ void store(const Layer& layer, int piece, const Runs& runs) const {
    if (!layer.stored ||
        (kBytes && kKnows & knows::kRare && layer.bytes.parts & ByteStage::kHalves))
      return;
    each_run(layer, piece, layer.out.output, layer.out.output_pitch,
             [&](int i, char* to, bool exists) {
               quantized::store_if(exists, to,
                                   Vector<uint32_t, 4>{runs[i].x, runs[i].y, runs[i].z, runs[i].w});
             });
  }

  // Writes run i to `place_of(i)` for the next layer. A filter that it does not read has zero
  // weights there, but may hold an infinity, or what a residual's slot held.
  template <class PlaceOf>
  __device__ __forceinline__ void pass_on(const Layer& layer, int piece, const Runs& runs,
                                          PlaceOf place_of) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) *place_of(i) = runs[i];
    if (!kBytes && (piece * kPiece < layer.first_read || (piece + 1) * kPiece > layer.end_read)) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        if (filter_of(piece, i) < layer.first_read || filter_of(piece, i) >= layer.end_read)
          *place_of(i) = {};
    }
  }

  // Through the slots, from the layout of results to that of inputs.
  __device__ __forceinline__ void turn(int piece, const Runs& runs, Operands<T>& operands) const {
    pass_on(p.body, piece, runs,
            [&](int i) { return reinterpret_cast<uint4*>(own_slots()) + i * 32; });
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kProducts<T>; ++k)
      load_matrices(shared_at(turned_row_ ^ k % 2 * 32) + k / 2 * 1024, operands[k]);
    __syncwarp();
  }

  // Finishes and stores a head's or a tail's sums. `pass(piece, runs)` sees each piece.
  template <int kColumns, class Pass>
  __device__ __forceinline__ void finish_whole(Accumulator<T, 1, kColumns>& whole,
                                               const Layer& layer, Pass pass) const {
#pragma unroll 1
    for (int piece = 0; piece < (kColumns == kPiece ? 1 : layer.pieces); ++piece) {
      Piece<T> sums;
      select<0, kColumns / kPiece>(piece, [&](auto index) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
#pragma unroll
          for (int i = 0; i < Piece<T>::kRun; ++i)
            sums.at(run % 2, run / 2, i) = whole.at(run % 2, index * kChunks + run / 2, i);
        }
      });
      Runs runs;
      finish(sums, layer, piece, runs);
      if (kColumns > kPiece) request(layer, piece + 1);
      pass(piece, runs);
      store(layer, piece, runs);
    }
  }

  // Where run i lies in the warp's swizzled rows of an input's piece.
  static __device__ __forceinline__ uint4* place_in(char* piece, int i) {
    const int offset = lane() / 4 * kPieceBytes<T> + lane() % 4 * 16;
    return reinterpret_cast<uint4*>(piece + i % 2 * 8 * kPieceBytes<T> +
                                    (swizzled(offset, kPieceBytes<T>) ^ i / 2 * 64));
  }

  // Each piece of the result also goes to `rows_of(piece)`.
  template <int kColumns, class RowsOf>
  __device__ __forceinline__ void finish_head(Accumulator<T, 1, kColumns>& head,
                                              RowsOf rows_of) const {
    finish_whole(head, p.head, [&](int piece, const Runs& runs) {
      pass_on(p.head, piece, runs, [&](int i) { return place_in(rows_of(piece), i); });
    });
    if (p.head.loads) request(p.body, 0);
  }

  // The body's first piece of the residual must have been requested. Products may be under way
  // until the engine is told to finish them.
  template <int kLast, class Engine>
  __device__ __forceinline__ void run_body_and_tail(Engine& engine) const {
    Accumulator<T, 1, kLast> tail;
    start(tail, p.tail);
    Operands<T> operands = {};
    const int to_first_sum =
        kBytes && p.shortcut_pieces ? p.shortcut.first_factors - p.body.first_factors : 0;
#pragma unroll 1
    for (int piece = 0;; ++piece) {
      const bool exists = piece < p.body.pieces;
      Piece<T> sums;
      start(sums, p.body, piece + to_first_sum);
      engine.start(sums.sums, tail.sums, operands);
      if (p.body.passes_on(piece - 1)) engine.multiply_operands(tail.sums, operands);
      if constexpr (kBytes) {
        if (exists && p.shortcut_pieces) {
          engine.multiply_shortcut(sums.sums);
          engine.finish(sums.sums, tail.sums, operands);
          keep_shortcut(sums, piece);
          engine.start(sums.sums, tail.sums, operands);
        }
      }
      if (exists) engine.multiply_body(sums.sums);
      engine.finish(sums.sums, tail.sums, operands);
      if (!exists) break;
      Runs runs;
      finish<true>(sums, p.body, piece, runs);  // most of the sums are the body's
      if (p.body.passes_on(piece))
        turn(piece, runs, operands);
      else
        memset(operands, 0, sizeof operands);  // which frees their registers until here
      request(p.body, piece + 1);
      store(p.body, piece, runs);
      __syncwarp();  // or the assembler takes the loop to diverge, and uses no uniform registers
    }
    request(p.tail, 0);
    engine.multiply_far_tail(tail.sums);
    if (p.tail.pieces) finish_whole(tail, p.tail, [](int, const Runs&) {});
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  // Spreads the same run of eight rows over all the banks.
  static __device__ __forceinline__ int slot_of(int lane) { return lane ^ lane >> 3; }

  __device__ __forceinline__ auto* own_slots() const {
    return reinterpret_cast<typename Piece<T>::Run*>(shared_at(own_slot_));
  }

  __device__ __forceinline__ Factors factors_of(const Layer& layer, int piece) const {
    return {reinterpret_cast<uint4*>(shared_at(factors_)) +
            (layer.first_factors + piece) * kFactorUnits};
  }

  static __device__ __forceinline__ int filter_of(int piece, int run) {
    return piece * kPiece + run / 2 * Piece<T>::kChunk + lane() % 4 * Piece<T>::kRun;
  }

  // Calls visit(i, address, exists) for each run of a piece of a tensor.
  template <class Visit>
  __device__ __forceinline__ void each_run(const Layer& layer, int piece, const void* tensor,
                                           unsigned pitch, Visit visit) const {
    const unsigned filter = filter_of(piece, 0);
    char* const first =
        const_cast<char*>(static_cast<const char*>(tensor)) + filter * unsigned{sizeof(T)};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      char* at;  // in one instruction, which the optimizer would take apart
      asm("mad.wide.u32 %0, %1, %2, %3;"
          : "=l"(at)
          : "r"(pixels[row]), "r"(pitch * unsigned{sizeof(T)}), "l"(first));
#pragma unroll
      for (int i = row; i < kRuns; i += 2)
        visit(i, at + i / 2 * 64, pixels[row] >= 0 && filter_of(piece, i) < layer.out.filters);
    }
  }

  const int factors_;
  int own_slot_, turned_row_;
};

}  // namespace onnxfuse::chain

// A chain of dense convolutions on every GPU. kernels/chain/layers.hpp names its parts.
//
// A block takes one tile. The head is the pipelined GEMM's own main loop. After it each warp keeps
// its inputs to itself, and the block shares a ring of weights, 64 filters by 64 channels a step.
#include "kernels/chain/rows.cuh"
#include "kernels/chain/sm80/params.hpp"
#include "kernels/device/launch.cuh"
#include "kernels/gemm/pipeline/mainloop.cuh"
#include "kernels/gemm/pipeline/results.cuh"

namespace onnxfuse::sm80_chain {
namespace {

using chain::kPiece, chain::kPieceBytes, chain::kProducts, chain::kWarpRows;
using sm80_gemm::await_stage, sm80_gemm::shared_at;

// The products of the body and the tail, for Rows::run_body_and_tail().
template <class T, int kLast> class Engine {
  using S = sm80_gemm::Shape<T, kRows, kPiece, kPieceBytes<T>, kWarpRows, kPiece>;
  using PieceSums = SumOf<T>[1][kPiece / 2];
  using TailSums = SumOf<T>[1][kLast / 2];
  using Operands = chain::Operands<T>;
  static constexpr int kHeldBytes = kWarpRows * kPieceBytes<T>;
  static constexpr int kSlotBytes = kPiece * kPieceBytes<T>;

 public:
  __device__ __forceinline__ explicit Engine(const Params& params)
      : params_(params), p_(params.layers) {}

  __device__ __forceinline__ char* held(int piece) const {
    return shared_at((S::warp() * params_.held_pieces + piece) * kHeldBytes);
  }

  // Starts the copies of the far pieces and of the first weights.
  __device__ __forceinline__ void fill(const chain::Rows<T>& rows) {
    int piece = 0;
#pragma unroll 1
    for (const Far& far : params_.far) {
      if (far.pieces) fetch_far(far, rows, piece);
      piece += far.pieces;
    }
    commit_copies();
#pragma unroll 1
    for (int step = 1; step < params_.stages; ++step) fetch_weights();
  }

  __device__ __forceinline__ void start(PieceSums&, TailSums&, Operands&) {}
  __device__ __forceinline__ void finish(PieceSums&, TailSums&, Operands&) {}

  __device__ __forceinline__ void multiply_operands(TailSums& tail, const Operands& operands) {
#pragma unroll
    for (int piece = 0; piece < kLast / kPiece; ++piece)
      if (piece < p_.tail.pieces) multiply<kLast>(tail[0], piece, await_weights(), operands);
  }

  __device__ __forceinline__ void multiply_shortcut(PieceSums& sums) {
    multiply_held(sums, 0, p_.shortcut_pieces);
  }

  __device__ __forceinline__ void multiply_body(PieceSums& sums) {
    multiply_held(sums, sizeof(T) == 1 ? p_.shortcut_pieces : 0, params_.body_steps);
  }

  __device__ __forceinline__ void multiply_far_tail(TailSums& tail) {
#pragma unroll 1
    for (int piece = 0; piece < p_.far_tail_pieces; ++piece) {
      Operands operands;
      read(p_.held_pieces + piece, operands);
      multiply_operands(tail, operands);
    }
  }

 private:
  __device__ __forceinline__ void fetch_far(const Far& far, const chain::Rows<T>& rows,
                                            int first) const {
    constexpr int kRuns = chain::Rows<T>::kRuns;
    const uint4* from[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int sample = max(rows.pixels[row], 0);
      const int x = p_.body.out.extents[2].peel(sample), y = p_.body.out.extents[1].peel(sample);
      const int64_t line = int64_t{sample} * far.height + y * far.strides[1];
      from[row] = static_cast<const uint4*>(far.input) +
                  (line * far.width + x * far.strides[0]) * far.pitch;
    }
    copy_columns<kRuns, 2>(0, far.pieces, 1, [&](int piece) {
      return [&, piece](int i) {
        const int unit = piece * S::kUnits + i / 2 * 4 + S::lane() % 4;
        return Copy{rows.place_in(held(first + piece), i), from[i % 2] + unit,
                    rows.pixels[i % 2] >= 0 && unit < far.units};
      };
    });
  }

  // In the order of Rows::run_body_and_tail(). The far tail's pieces count on from the body's.
  __device__ __forceinline__ void fetch_weights() {
    const int beyond = piece_ - p_.body.pieces, body_steps = beyond < 0 ? params_.body_steps : 0;
    if (beyond < p_.far_tail_pieces) {
      const bool of_body = step_ < body_steps;
      const Weights& weights = of_body      ? params_.body_weights[step_]
                               : beyond < 0 ? params_.tail_weights
                                            : params_.far_tail_weights;
      const int unit = weights.first_unit + S::unit() +
                       (of_body      ? 0
                        : beyond < 0 ? piece_
                                     : beyond) *
                           S::kUnits;
      copier_.aim((of_body ? piece_ : step_ - body_steps) * kPiece,
                  of_body ? p_.body.out.filters : p_.tail.out.filters, weights.filter_units);
      copier_.copy(params_.ring_offset + write_slot_,
                   static_cast<const uint4*>(weights.data) + unit, unsigned(unit) < weights.units);
      const bool has_tail = beyond >= 0 || p_.body.passes_on(piece_);
      if (++step_ == body_steps + (has_tail ? p_.tail.pieces : 0)) step_ = 0, ++piece_;
      advance(write_slot_);
    }
    commit_copies();
  }

  // Returns the next step's slot, and fills the last one's again.
  __device__ __forceinline__ uint32_t await_weights() {
    copier_.land();
    await_stage<2>(params_.stages);
    __syncthreads();
    fetch_weights();
    const uint32_t slot = params_.ring_offset + read_slot_;
    advance(read_slot_);
    return slot;
  }

  __device__ __forceinline__ void advance(uint32_t& slot) const {
    slot = sm80_gemm::next_slot(slot, kSlotBytes, params_.stages * kSlotBytes);
  }

  __device__ __forceinline__ void read(int piece, Operands& operands) const {
    const uint32_t row = S::lane() % 16 * kPieceBytes<T> + S::lane() / 16 * 16;
#pragma unroll
    for (int k = 0; k < kProducts<T>; ++k)
      load_matrices(held(piece) + (S::swizzled(row) ^ k * 32), operands[k]);
  }

  __device__ __forceinline__ void multiply_held(PieceSums& sums, int begin, int end) {
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      const uint32_t slot = await_weights();
      Operands operands;
      read(step < p_.held_pieces ? step : step + p_.far_tail_pieces + skipped(), operands);
      multiply<kPiece>(sums[0], 0, slot, operands);
    }
  }

  // The head's first pieces that the body does not read.
  __device__ __forceinline__ int skipped() const { return p_.head.first_read / kPiece; }

  // Adds to one piece of the sums of kColumns filters.
  template <int kColumns>
  __device__ __forceinline__ void multiply(SumOf<T>* sums, int piece, uint32_t slot,
                                           const Operands& operands) const {
    constexpr int kChunks = chain::Piece<T>::kChunks;
#pragma unroll
    for (int i = 0; i < kProducts<T> * kPiece / 16; ++i) {
      const int k = i / (kPiece / 16), pair = i % (kPiece / 16);
      uint32_t b[4];
      load_matrices(
          shared_at(slot + (S::swizzled(S::weight_row()) ^ k * 32)) + pair * 16 * kPieceBytes<T>,
          b);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int n = 2 * pair + half;
        mma<T>(sums + Accumulator<T, 1, kColumns>::index_of(0, piece * kChunks + n % kChunks,
                                                            n / kChunks * 2),
               operands[k], b[2 * half], b[2 * half + 1]);
      }
    }
  }

  const Params& params_;
  const chain::Layers& p_;
  sm80_gemm::WeightCopier<S> copier_;
  int piece_ = 0, step_ = 0;  // of the next fetch
  uint32_t read_slot_ = 0, write_slot_ = 0;
};

template <class S, class Feeder>
__device__ __forceinline__ void multiply_head(const sm80_gemm::Params& p,
                                              const sm80_gemm::Place& place,
                                              const chain::Rows<typename S::Element>& rows,
                                              typename S::template Sums<>& head) {
  Feeder feed(p, place, 0);
  const sm80_gemm::Mainloop<S, Feeder> mainloop{p, feed, uint32_t(p.input_ring_bytes), p.steps};
  mainloop.fill();
  if constexpr (std::is_same_v<Feeder, sm80_gemm::HaloFeed<S>>) feed.find_padding();
  await_stage<0>(p.stages);
  rows.settle_factors(S::warp(), S::kWarps);
  __syncthreads();  // for the factors
  rows.start(head, rows.p.head);
  mainloop.multiply(head, sm80_gemm::Unchanged{});
  __syncthreads();
}

template <class T, int kFirst, int kLast>
__global__ __launch_bounds__(most_threads(kLast, kTuring),
                             1) void conv(const __grid_constant__ Params params) {
  if constexpr (!kMultiplies<T>) return absent();
  using S = sm80_gemm::Shape<T, kRows, kFirst, row_bytes_for(sizeof(T), kFirst), kWarpRows, kFirst>;
  using Rows = chain::Rows<T>;
  const chain::Layers& p = params.layers;
  release_next_kernel();
  const sm80_gemm::Place place(params.head, blockIdx.x, kRows, kFirst, false);
  Rows rows(p, params.factors_offset, params.slots_offset, S::warp());
  sm80_gemm::find_pixels<S>(params.head, place, params.halo && params.head.scatters, false,
                            rows.pixels);
  wait_for_inputs();
  rows.fetch_factors(S::warp(), S::kWarps);
  commit_copies();
  rows.request_first();

  Accumulator<T, 1, kFirst> head = {};
  if (params.halo)
    multiply_head<S, sm80_gemm::HaloFeed<S>>(params.head, place, rows, head);
  else if (p.head.pieces)
    multiply_head<S, sm80_gemm::GatherFeed<S>>(params.head, place, rows, head);
  Engine<T, kLast> engine(params);
  engine.fill(rows);
  if (p.head.pieces) {
    rows.finish_head(
        head, [&](int piece) { return engine.held(p.held_pieces + p.far_tail_pieces + piece); });
  } else {
    await_stage<1>(params.stages);
    rows.settle_factors(S::warp(), S::kWarps);
    __syncthreads();  // for the factors
  }
  rows.template run_body_and_tail<kLast>(engine);
}

template <class T, size_t kIndex> void add_tile(KernelTable& table) {
  constexpr chain::Widths kOwn = kWidths[kIndex];
  add_variants(table, {kDataTypeOf<T>, kOwn.head, kOwn.tail, conv<T, kOwn.head, kOwn.tail>});
}

template <class T> void add_tiles(KernelTable& table) {
  add_tile<T, 0>(table), add_tile<T, 1>(table), add_tile<T, 2>(table);
}

}  // namespace

// There is no bfloat16 version, whose gain would not pay for its share of the wheel.
void add_kernels(KernelTable& table) { add_tiles<__half>(table), add_tiles<int8_t>(table); }

}  // namespace onnxfuse::sm80_chain

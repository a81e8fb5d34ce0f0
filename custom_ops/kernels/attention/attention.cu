// FusedAttention: the choice of a tile, and a slow kernel for the heads that no tile takes.
#include <algorithm>
#include <cfloat>

#include "kernels/attention/tiled.cuh"
#include "kernels/memory/elementwise.cuh"

namespace onnxfuse {
namespace {

using namespace attention;

// Any type, width and alignment. A warp takes one query and 32 of its result's channels, and its
// lanes score 32 keys at a time.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    general_kernel(const __grid_constant__ Attention a, unsigned items) {
  release_next_kernel();
  wait_for_inputs();
  unsigned item = blockIdx.x * kWarps + threadIdx.x / 32;
  if (item >= items) return;  // with its whole warp
  const auto take = [&](unsigned count) {
    const unsigned digit = item % count;
    item /= count;
    return digit;
  };
  const int lane = threadIdx.x % 32, channel = take(ceil_div(a.value_channels, 32)) * 32 + lane;
  const unsigned query = take(a.queries), head = take(a.heads), sequence = item;
  const unsigned row = a.rows_of(sequence, a.queries)[query];
  const auto key_rows = a.rows_of(sequence, a.keys);
  const T* q = head_of<T>(a.q, row, head);
  float peak = -FLT_MAX, total = 0, sum = 0;
  for (int first = 0; first < a.keys; first += 32) {
    const int key = min(first + lane, a.keys - 1);
    const T* k = head_of<T>(a.k, key_rows[key], head);
    float own = 0, q_squares = 0, k_squares = 0;
#pragma unroll 1
    for (int c = 0; c < a.key_channels; ++c) {
      const float x = float(q[c]), y = float(k[c]);
      own += x * y, q_squares += x * x, k_squares += y * y;
    }
    own = __fmul_rn(own * a.factor_for(q_squares) * a.factor_for(k_squares), a.scale_of(head));
    for (const auto& term : a.terms)
      if (term.data) own += term.at(sequence, head)[query * term.query_stride + key];
#pragma unroll 1
    for (int i = 0; i < min(32, a.keys - first); ++i) {
      const float score = __shfl_sync(~0u, own, i), raised = fmaxf(peak, score);
      const float fade = expf(peak - raised), weight = expf(score - raised);
      const T value =
          head_of<T>(a.v, key_rows[first + i], head)[min(channel, a.value_channels - 1)];
      peak = raised, total = total * fade + weight, sum = sum * fade + weight * float(value);
    }
  }
  if (channel < a.value_channels)
    head_of<T>(a.result(), row, head)[channel] = T(a.zero_nan && !(total > 0) ? 0 : sum / total);
}

bool is_aligned(const Attention& a) {
  int64_t sizes = a.key_channels | a.value_channels;
  for (const auto& operand : {a.q, a.k, a.v}) sizes |= operand.pitch | operand.step;
  return elementwise::access_bytes(sizes * size_of(a.type),
                                   {a.q.data, a.k.data, a.v.data, a.output}) == 16;
}

template <class T>
const char* launch_attention(const Attention& a, const Device& device, cudaStream_t stream) {
  const int64_t pairs = int64_t{a.sequences} * a.heads;
  if constexpr (sizeof(T) == 2) {
    const auto run = [&]<int kBlocks, class Shape>(elementwise::Constant<kBlocks>, Shape,
                                                   const char* name) {
      const dim3 grid(unsigned(pairs * ceil_div(a.queries, Shape::kQueries)));
      launch(tiled_kernel<T, Shape, kBlocks>,
             {.grid = grid,
              .block = dim3(kThreads),
              .shared_bytes = Shape::kSharedBytes,
              .even = true},
             device, stream, a);
      return name;
    };
    using elementwise::Constant;
    const int width = is_aligned(a) ? std::max(a.key_channels, a.value_channels) : INT32_MAX;
    if constexpr (std::is_same_v<T, __half>) {  // The build has no room for these in bfloat16 too.
      // Two bands fetch the keys half as often, if they have no more idle rows and fill the GPU.
      const bool is_long =
          !a.is_cosine() && a.keys > 64 &&
          8 * round_up<int64_t>(a.queries, 128) <= 9 * round_up<int64_t>(a.queries, 64) &&
          2 * pairs * ceil_div(a.queries, 128) >= 3 * device.multiprocessors;
      if (width <= 32 && is_long) return run(Constant<3>{}, Tile<32, 64, 2>{}, "attention_32_long");
      if (width <= 32) return run(Constant<4>{}, Tile<32, 64, 1>{}, "attention_32");
      if (width <= 48 && is_long) return run(Constant<2>{}, Tile<48, 64, 2>{}, "attention_48_long");
      if (width <= 64 && is_long) return run(Constant<2>{}, Tile<64, 64, 2>{}, "attention_64_long");
      if (width > 64 && width <= 96) return run(Constant<2>{}, Tile<96, 64, 1>{}, "attention_96");
    }
    if (width <= 64) return run(Constant<3>{}, Tile<64, 64, 1>{}, "attention_64");
    if (width <= 160) return run(Constant<2>{}, Tile<160, 32, 1>{}, "attention_160");
  }
  const unsigned items = unsigned(pairs * a.queries * ceil_div(a.value_channels, 32));
  launch(general_kernel<T>, {dim3(ceil_div<unsigned>(items, kWarps)), dim3(kThreads)}, device,
         stream, a, items);
  return "attention_general";
}

}  // namespace

const char* run_on_gpu(const Attention& attention, const Device& device, cudaStream_t stream) {
  return with_type(attention.type, [&](auto element) {
    return launch_attention<decltype(element)>(attention, device, stream);
  });
}

}  // namespace onnxfuse

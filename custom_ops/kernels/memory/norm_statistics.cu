// NormStatistics, without atomics, so that the order of every sum is fixed.
//
// A block reduces a slab of channels in a part of one sample's pixels. Its threads form rows of
// `lanes` vectors, and the rows share out the pixels. A thread's sums are shifted by its own first
// pixel, and from there on means and variances are joined. A block that has all of its groups
// writes the norm. Otherwise finish_norm() follows.
#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "kernels/device/divisor.hpp"
#include "kernels/device/vector.cuh"
#include "kernels/memory/elementwise.cuh"
#include "kernels/memory/finish_norm.cuh"

namespace onnxfuse {
namespace summing {

using namespace elementwise;

constexpr int kThreads = 256, kMaxBlock = 512, kResident = 3;
constexpr int kMaxSlab = kThreads;  // channels per block
constexpr int kTogether = 8;        // loads in flight per thread

template <class T> struct Arguments {
  const T* x;
  PartialSums* partials;  // null where the blocks write the norm
  NormWriter<T> writer;
  Divisor lanes, slab, slabs, parts;
  Divisor width;  // of a cell: the channels of a slab that are joined into one result
  unsigned area, part_pixels, pitch;  // the last in bytes
  int channels, cells, rows, ranks, team_bits;
  bool backwards;
};

template <class T, int V>
__global__ void __maxnreg__(80) statistics_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  extern __shared__ __align__(16) float2 by_row[];  // each row's mean and spread of each channel
  __shared__ float counts[kMaxBlock];
  __shared__ Moments by_rank[kMaxBlock], by_cell[kMaxSlab];
  release_next_kernel();
  const int thread = threadIdx.x, slab = a.slab.value();
  int sample = int(block_index(a.backwards)), row = thread;
  const int first_channel = a.slabs.peel(sample) * slab, part = a.parts.peel(sample);
  const int lane = a.lanes.peel(row), channel = first_channel + lane * V;
  const unsigned first = part * a.part_pixels + row;
  const unsigned end =
      row < a.rows && channel < a.channels ? min((part + 1) * a.part_pixels, a.area) : 0;
  const char* x =
      reinterpret_cast<const char*>(a.x + channel) + uint64_t{a.area} * a.pitch * sample;
  const bool writes = !a.partials && thread < min(slab, a.channels - first_channel);
  if (writes) a.writer.prefetch(first_channel + thread);
  wait_knowing(sample, first, end);

  NormAffine<T> affine;
  if (writes) affine = a.writer.load(sample, first_channel + thread);
  Vector<T, V> pivot = {};
  float sums[V] = {}, squares[V] = {};
  int count = 0;
#pragma unroll 1
  for (unsigned next = first; next < end; next += kTogether * a.rows) {
    Vector<T, V> taps[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      // In place of a pixel past the end, the pivot adds nothing.
      const unsigned pixel = next + i * a.rows, source = pixel < end ? pixel : first;
      taps[i] = Vector<T, V>::load(reinterpret_cast<const T*>(x + uint64_t{source} * a.pitch));
      count += pixel < end;
    }
    // The assembler would save registers by putting off the later loads.
    __syncwarp(__activemask());
    if (next == first) pivot = taps[0];
#pragma unroll
    for (int i = 0; i < kTogether * V; ++i) {
      const float offset = taps[i / V][i % V] - pivot[i % V];
      sums[i % V] += offset, squares[i % V] += offset * offset;
    }
  }
  if (lane == 0) counts[row] = float(count);
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const Moments own = Moments::of({float(count), pivot[i], sums[i], squares[i]});
    by_row[thread * V + i] = {own.mean, own.spread};
  }
  __syncthreads();

  // Each channel has `ranks` threads, which share out its rows.
  int rank = thread;
  const int column = a.slab.peel(rank);
  if (rank < a.ranks) {
    PartialSums all = {};
#pragma unroll 4
    for (int i = rank; i < a.rows; i += a.ranks)
      absorb(all, {counts[i], by_row[i * slab + column].x, 0, by_row[i * slab + column].y});
    by_rank[column * a.ranks + rank] = Moments::of(all);
  }
  __syncthreads();

  // Each cell has a team of lanes.
  const int members = 1 << a.team_bits, member = thread & (members - 1);
  const int cell = thread >> a.team_bits, entries = a.width.value() * a.ranks;
  const bool exists = cell * a.width.value() < min(slab, a.channels - first_channel);
  Moments moments;
#pragma unroll 2
  for (int i = member; exists && i < entries; i += members)
    moments.join(by_rank[cell * entries + i]);
  moments.join_lanes(members);
  if (a.partials) {
    const int64_t cells_before = int64_t{sample} * a.cells + a.width.divide(first_channel) + cell;
    if (exists && member == 0) a.partials[cells_before * a.parts.value() + part] = moments.sums();
    return;
  }
  if (exists && member == 0) by_cell[cell] = moments;
  __syncthreads();
  if (writes)
    a.writer.store(sample, first_channel + thread, by_cell[a.width.divide(thread)], affine);
}

struct Division {
  int64_t slab, threads, part_pixels, parts, width;

  bool is_whole(const NormStatistics& op) const { return parts == 1 && width == op.group_channels; }
};

// One launch, in which a block has whole groups, is best where that leaves each block little to
// read or makes enough blocks. A slab is 32-byte sectors at least, and grows to 128-byte lines, or
// a round of loads, while there are more blocks than multiprocessors.
std::optional<Division> divide_by_groups(const NormStatistics& op, int64_t vector,
                                         const Device& device) {
  const int64_t element = size_of(op.type), unit = std::lcm(vector, op.group_channels);
  if (unit > kMaxSlab) return {};
  const auto blocks = [&](int64_t slab) { return op.batch * ceil_div(op.channels, slab); };
  int64_t slab = std::min(round_up(32 / element, unit), op.channels);
  const auto is_short = [&] { return 2 * op.area * slab / vector <= kThreads * kTogether; };
  while ((slab * element < 128 || is_short()) &&
         2 * slab <= std::min<int64_t>(op.channels, kMaxSlab) &&
         blocks(2 * slab) >= device.multiprocessors)
    slab *= 2;
  const int64_t loads = op.area * slab / vector;
  const bool fills = blocks(slab) >= device.multiprocessors * 9 / 10 &&
                     (slab * element >= 64 || slab == op.channels);
  if (loads * 16 > cost::kQuickNormBytes && !fills) return {};
  const bool wide = loads > kThreads * kTogether && blocks(slab) <= device.multiprocessors;
  return Division{slab, wide ? kMaxBlock : kThreads, op.area, 1, op.group_channels};
}

// Parts are small enough to fill the GPU, and for a large tensor to be read in order.
Division divide_by_pixels(const NormStatistics& op, int64_t vector, const Device& device) {
  constexpr int64_t kMostRounds = 2;
  const int64_t vectors = op.channels / vector, element = size_of(op.type);
  const int64_t most_lanes = std::min(256 / element, int64_t{kMaxSlab}) / vector;
  const int64_t lanes = ceil_div(vectors, ceil_div(vectors, most_lanes));
  // Slabs start on sectors.
  const int64_t slab = std::min(round_up(lanes * vector, 32 / element), op.channels);
  const int64_t rows = kThreads / (slab / vector), columns = op.batch * ceil_div(op.channels, slab);
  const int64_t wave = std::max<int64_t>(kResident * device.multiprocessors / columns, 1);
  const int64_t round_pixels = rows * kTogether;
  const int64_t rounds =
      std::min(ceil_div(op.area, wave * round_pixels), kMostRounds * 16 / (vector * element));
  return {slab, kThreads, rounds * round_pixels, ceil_div(op.area, rounds * round_pixels),
          slab == op.channels ? op.group_channels : std::gcd(slab, op.group_channels)};
}

Division divide(const NormStatistics& op, int64_t vector, const Device& device) {
  const auto whole = divide_by_groups(op, vector, device);
  return whole ? *whole : divide_by_pixels(op, vector, device);
}

template <class T, int V>
const char* launch_statistics(const NormStatistics& op, const Device& device, cudaStream_t stream) {
  const Division division = divide(op, V, device);
  const auto [slab, threads, part_pixels, parts, width] = division;
  const int64_t slabs = ceil_div(op.channels, slab), blocks = op.batch * parts * slabs;
  require_countable(blocks);
  const int64_t team = std::min<int64_t>(std::bit_floor(uint64_t(threads / (slab / width))), 32);
  const bool whole = division.is_whole(op), backwards = !last_launch_went_backwards;
  const Partials partials{static_cast<PartialSums*>(op.workspace), parts, int(width)};
  const Arguments<T> a{.x = static_cast<const T*>(op.input),
                       .partials = whole ? nullptr : partials.sums,
                       .writer = NormWriter<T>(op),
                       .lanes = Divisor(slab / V),
                       .slab = Divisor(slab),
                       .slabs = Divisor(slabs),
                       .parts = Divisor(parts),
                       .width = Divisor(width),
                       .area = unsigned(op.area),
                       .part_pixels = unsigned(part_pixels),
                       .pitch = unsigned(op.input_pitch() * sizeof(T)),
                       .channels = int(op.channels),
                       .cells = int(op.channels / width),
                       .rows = int(threads / (slab / V)),
                       .ranks = int(threads / slab),
                       .team_bits = std::countr_zero(uint64_t(team)),
                       .backwards = backwards};
  launch(statistics_kernel<T, V>,
         {unsigned(blocks), unsigned(threads), int(threads * V * sizeof(float2)), 1, backwards},
         device, stream, a);
  if (whole) return "norm_statistics";
  finish_norm(op, partials, device, stream);
  return "norm_statistics_parts";
}

}  // namespace summing

void finish_norm(const NormStatistics& statistics, const Partials& partials, const Device& device,
                 cudaStream_t stream) {
  elementwise::require_countable(2 * statistics.batch * statistics.channels);
  with_type(statistics.type,
            [&]<class T>(T) { finishing::launch_finish<T>(statistics, partials, device, stream); });
}

// The input's address, and so the width of its accesses, may not be known yet.
size_t workspace_bytes(const NormStatistics& op, const Device& device) {
  using namespace summing;
  size_t most = 0;
  for (const int64_t vector : {16 / size_of(op.type), 2, 1}) {
    if (op.channels % vector != 0) continue;
    const Division division = divide(op, vector, device);
    if (!division.is_whole(op))
      most = std::max<size_t>(most, op.batch * op.channels / division.width * division.parts);
  }
  return most * sizeof(PartialSums);
}

const char* run_on_gpu(const NormStatistics& op, const Device& device, cudaStream_t stream) {
  using namespace summing;
  require_countable(2 * op.area);
  require_countable(2 * op.batch * op.input_pitch());
  const int bytes = access_bytes((op.channels | op.input_gap) * size_of(op.type), {op.input});
  return with_vector(op.type, bytes, [&]<class T, int V>(T, Constant<V>) {
    return launch_statistics<T, V>(op, device, stream);
  });
}

}  // namespace onnxfuse

// Joins partial statistics. A team of threads, from one to a whole block, takes one group of one
// sample, whose entries lie side by side.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/device/architecture.cuh"
#include "kernels/device/divisor.hpp"
#include "kernels/memory/elementwise.cuh"
#include "kernels/memory/moments.cuh"
#include "plan/cost.hpp"

namespace onnxfuse::finishing {

using namespace elementwise;

constexpr int kWarp = 32, kMaxTeam = 512, kLeastThreads = 128;
constexpr int kTogether = 8;  // loads in flight per thread

template <class T> struct Arguments {
  PartialSums* sums;
  NormWriter<T> writer;
  Divisor groups, runs;  // in a sample, and in a group
  int teams, team_bits, group_channels;
  int64_t entries;  // in a group
  int run_entries, stride;
};

// Where a group has several runs, each one's whole takes the place of its first entry, for a second
// launch to join.
template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1)
    finish_norm_kernel(const __grid_constant__ Arguments<T> a) {
  if constexpr (!kHasType<T>) return absent();
  __shared__ Moments by_warp[kMaxTeam / kWarp];
  release_next_kernel();
  const int members = 1 << a.team_bits, member = threadIdx.x & (members - 1);
  const int team = blockIdx.x * (blockDim.x >> a.team_bits) + (threadIdx.x >> a.team_bits);
  int sample = min(team, a.teams - 1);
  const int64_t start = int64_t{a.runs.peel(sample)} * a.run_entries;
  PartialSums* sums = a.sums + sample * a.entries + start;
  const int count = int(min(a.entries - start, int64_t{a.run_entries}));
  const int first_channel = a.groups.peel(sample) * a.group_channels;
  const int channel = first_channel + min(member, a.group_channels - 1);
  a.writer.prefetch(channel);
  wait_knowing(count, channel);

  NormAffine<T> affine = a.writer.load(sample, channel);
  Moments moments;
#pragma unroll 1
  for (int first = member; first < count; first += kTogether * members) {
    PartialSums parts[kTogether] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      if (first + i * members < count) parts[i] = sums[unsigned(first + i * members) * a.stride];
    PartialSums all = {};
#pragma unroll
    for (const PartialSums& part : parts) absorb(all, part);
    moments.join(Moments::of(all));
  }
  moments.join_lanes(members);
  if (members > kWarp) {
    const int warps = members / kWarp;
    if (member % kWarp == 0) by_warp[member / kWarp] = moments;
    __syncthreads();
    if (member / kWarp * kWarp >= a.group_channels) return;
    moments = by_warp[member & (warps - 1)];
    moments.join_lanes(warps);
  }
  const auto from_first = [&](float value) {
    return __shfl_sync(~0u, value, 0, min(members, kWarp));
  };
  moments = {from_first(moments.count), from_first(moments.mean), from_first(moments.spread)};

  if (team >= a.teams) return;
  if (a.runs.value() > 1) {
    if (member == 0) *sums = moments.sums();
    return;
  }
#pragma unroll 1
  for (int i = member; i < a.group_channels; i += members) {
    if (i > member) affine = a.writer.load(sample, first_channel + i);
    a.writer.store(sample, first_channel + i, moments, affine);
  }
}

template <class T>
void launch_finish(const NormStatistics& op, const Partials& partials, const Device& device,
                   cudaStream_t stream) {
  const int64_t groups = op.channels / op.group_channels;
  const int64_t entries = op.group_channels / partials.width * partials.parts;
  require_countable(entries);
  const auto join = [&](int64_t runs, int64_t run_entries, int stride) {
    const int64_t teams = op.batch * groups * runs;
    const int64_t wanted = std::max(ceil_div<int64_t>(run_entries, kTogether), op.group_channels);
    int team = int(std::bit_ceil(uint64_t(std::min<int64_t>(wanted, kMaxTeam))));
    // A warp costs no more than a part of one.
    while (team < std::min<int64_t>(kWarp, run_entries) &&
           teams * team < kWarp * device.multiprocessors)
      team *= 2;
    // Teams that cannot all be resident would only wait for each other.
    while (team > kWarp && teams * team > int64_t{kMaxTeam} * 2 * device.multiprocessors) team /= 2;
    const int threads = team > kWarp ? team : kLeastThreads;
    launch(finish_norm_kernel<T>,
           {.grid = unsigned(ceil_div<int64_t>(teams * team, threads)),
            .block = unsigned(threads),
            .backwards = last_launch_went_backwards},
           device, stream,
           {partials.sums, NormWriter<T>(op), Divisor(groups), Divisor(runs), int(teams),
            std::countr_zero(unsigned(team)), int(op.group_channels), entries, int(run_entries),
            stride});
  };
  if (entries <= cost::kMostFinishEntries) return join(1, entries, 1);
  const int64_t runs = ceil_div(entries, cost::kFinishRunEntries);
  join(runs, cost::kFinishRunEntries, 1);
  join(1, runs, cost::kFinishRunEntries);
}

}  // namespace onnxfuse::finishing

// Which epilogues one compiled version of a kernel has code for.
//
// A launch starts by fetching up to 64 KB of its kernel's code, used or not, into a cache of twice
// that size which its neighbours share. What lies beyond comes from L2, an instruction every six
// clocks. So the most used kernels have lean versions, with nothing for the rarer epilogues.
#pragma once

#include <type_traits>

#include "core/family.hpp"

namespace onnxfuse {

// Bits. Every version has the clamps that end an epilogue.
using Repertoire = unsigned;

namespace knows {
inline constexpr Repertoire kClamps = 0, kResidual = 1, kLeaky = 2, kSilu = 4, kHardSwish = 8;
// Any other epilogue, and whatever else a kernel's lean versions leave out.
inline constexpr Repertoire kRare = 16;
inline constexpr Repertoire kCurves = kLeaky | kSilu | kHardSwish;
inline constexpr Repertoire kAll = kResidual | kCurves | kRare;
}  // namespace knows

// A portable kernel has its lean versions on Hopper alone. Elsewhere they are compiled empty, and
// its launch must ask for the whole.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
template <Repertoire kKnows> constexpr bool kHasVersion = kKnows == knows::kAll;
#else
template <Repertoire kKnows> constexpr bool kHasVersion = true;
#endif

inline Repertoire portable_needs(Repertoire needed, const Device& device) {
  return family_of(device) == Family::kSm90 ? needed : knows::kAll;
}

// Finds a kernel's leanest version that has what a launch needs.
template <class Params> using Versions = void (*(*)(Repertoire needed))(Params);

// `version(constant)` is the kernel for a repertoire. The lean ones are in the order of their
// sizes, and are compiled only with kHasLean.
template <bool kHasLean, Repertoire... kLean, class Version>
auto leanest(Repertoire needed, Version version) {
  if constexpr (kHasLean) {
    decltype(version(std::integral_constant<Repertoire, knows::kAll>{})) found = nullptr;
    ((found =
          found || needed & ~kLean ? found : version(std::integral_constant<Repertoire, kLean>{})),
     ...);
    if (found) return found;
  }
  return version(std::integral_constant<Repertoire, knows::kAll>{});
}

}  // namespace onnxfuse

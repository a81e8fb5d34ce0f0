// A set of enumerators.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace onnxfuse {

template <class Enum> class Flags {
 public:
  constexpr Flags() = default;
  constexpr Flags(Enum member) : bits_(uint64_t{1} << int(member)) {}
  constexpr Flags(std::initializer_list<Enum> members) {
    for (const Enum member : members) add(member);
  }

  constexpr void add(Enum member, bool wanted = true) { bits_ |= uint64_t{wanted} << int(member); }
  constexpr bool has(Flags others) const { return (others.bits_ & ~bits_) == 0; }
  friend constexpr Flags operator|(Flags a, Flags b) { return a.bits_ |= b.bits_, a; }

 private:
  uint64_t bits_ = 0;
};

}  // namespace onnxfuse

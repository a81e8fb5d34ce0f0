#include "core/json.hpp"

#include <cstdio>

namespace onnxfuse {
namespace {

struct CodePoint {
  char32_t value;
  size_t bytes;
};

CodePoint decode(std::string_view text) {
  constexpr CodePoint kInvalid{0xfffd, 1};
  const unsigned char lead = text[0];
  if (lead < 0x80) return {lead, 1};
  const size_t bytes = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc0 || lead > 0xf4 || bytes > text.size()) return kInvalid;
  char32_t value = lead & (0x7f >> bytes);
  for (const unsigned char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return kInvalid;
    value = value << 6 | (next & 0x3f);
  }
  constexpr char32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = value >= 0xd800 && value <= 0xdfff;
  if (value < kSmallest[bytes] || value > 0x10ffff || surrogate) return kInvalid;
  return {value, bytes};
}

}  // namespace

std::string json_string(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const auto [value, bytes] = decode(text);
    // Control characters are all escaped, so that a name is also harmless in a terminal.
    if (value < 0x20 || (value >= 0x7f && value < 0xa0) || value == 0xfffd) {
      char escape[16];
      std::snprintf(escape, sizeof escape, "\\u%04x", unsigned(value));
      json += escape;
    } else {
      if (value == '"' || value == '\\') json += '\\';
      json += text.substr(0, bytes);
    }
    text.remove_prefix(bytes);
  }
  return json + '"';
}

}  // namespace onnxfuse

#pragma once

#include <string>
#include <string_view>

namespace onnxfuse {

// `text` as a JSON string, quotes included. A byte that is not valid UTF-8 becomes U+FFFD.
std::string json_string(std::string_view text);

// The list of what `write` makes of each item.
template <class Items, class Write> std::string json_list(const Items& items, Write write) {
  std::string list(1, '[');
  for (const auto& item : items) list.append(list.size() > 1 ? ", " : "").append(write(item));
  return list += ']';
}

}  // namespace onnxfuse

#pragma once

#include <string>
#include <string_view>

namespace onnxfuse {

// `text` as a JSON string, quotes included. A byte that is not valid UTF-8 becomes U+FFFD.
std::string json_string(std::string_view text);

}  // namespace onnxfuse

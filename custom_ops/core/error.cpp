#include <sstream>

#include "core/error.hpp"

namespace onnxfuse {

TextPart::TextPart(const char* text)
    : value_(text), write_([](std::ostream& stream, const void* part) {
        stream << static_cast<const char*>(part);
      }) {}

std::string join_parts(std::initializer_list<TextPart> parts) {
  std::ostringstream text;
  for (const TextPart& part : parts) part.write(text);
  return text.str();
}

void refuse_with(std::initializer_list<TextPart> parts) {
  throw InvalidArgument(join_parts(parts));
}

}  // namespace onnxfuse

#include "core/error.hpp"

#include <charconv>

namespace onnxfuse {

std::string text_of(double number) {
  char text[16];
  return {text, std::to_chars(text, std::end(text), number, std::chars_format::general, 6).ptr};
}

TextPart::TextPart(const char* text)
    : value_(text),
      write_([](const void* part) { return std::string(static_cast<const char*>(part)); }) {}

std::string join_parts(std::initializer_list<TextPart> parts) {
  std::string text;
  for (const TextPart& part : parts) text += part.text();
  return text;
}

void refuse_with(std::initializer_list<TextPart> parts) {
  throw InvalidArgument(join_parts(parts));
}

}  // namespace onnxfuse

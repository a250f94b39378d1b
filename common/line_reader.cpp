#include "common/line_reader.h"

#include <utility>

namespace fcvm {

kj::Promise<bool> LineReader::fill() {
  return stream.tryRead(block.data(), 1, block.size()).then([this](size_t count) {
    buffer.append(block.data(), count);
    return count > 0;
  });
}

kj::Promise<std::optional<std::string>> LineReader::next() {
  using Line = std::optional<std::string>;
  size_t end = buffer.find('\n');
  if (end != std::string::npos) {
    std::string line = buffer.substr(0, end);
    buffer.erase(0, end + 1);
    if (line.ends_with('\r')) line.pop_back();
    return Line(kj::mv(line));
  }
  if (buffer.size() >= MAX_LINE_BYTES) return Line(std::exchange(buffer, {}));
  return fill().then([this](bool more) -> kj::Promise<Line> {
    if (more) return next();
    return buffer.empty() ? Line() : Line(std::exchange(buffer, {}));
  });
}

kj::Promise<std::string> LineReader::take(size_t count) {
  if (buffer.size() < count) {
    return fill().then([this, count](bool more) { return take(more ? count : buffer.size()); });
  }
  std::string taken = buffer.substr(0, count);
  buffer.erase(0, count);
  return taken;
}

}  // namespace fcvm

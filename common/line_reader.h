#pragma once

#include <kj/async-io.h>

#include <array>
#include <optional>
#include <string>

namespace fcvm {

// Reads lines from a peer that may send anything, in bounded memory.
class LineReader {
 public:
  explicit LineReader(kj::AsyncInputStream& stream) : stream(stream) {}

  // Without its ending. An overlong line comes in pieces. Nothing means the end of the stream.
  kj::Promise<std::optional<std::string>> next();
  // Exactly `count` bytes, or as many as there are.
  kj::Promise<std::string> take(size_t count);

  static constexpr size_t MAX_LINE_BYTES = 4096;

 private:
  kj::Promise<bool> fill();

  kj::AsyncInputStream& stream;
  std::string buffer;
  std::array<char, MAX_LINE_BYTES> block{};
};

}  // namespace fcvm

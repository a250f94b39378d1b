#pragma once
// The link's framing, for both of its ends. A frame is a header and a payload padded to 8 bytes:
// either a message from link.capnp or a stretch of a command's stream.

#include <capnp/message.h>
#include <capnp/serialize.h>
#include <kj/debug.h>

#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "guest/link.capnp.h"

namespace fcvm::link {

enum class FrameKind : uint8_t { MESSAGE, STDIN, STDOUT, STDERR };

struct FrameHeader {
  uint32_t channel;
  uint32_t bytes : 24;
  uint32_t kind : 8;
};
static_assert(sizeof(FrameHeader) == sizeof(capnp::word));

constexpr uint32_t VSOCK_PORT = 1024;
constexpr size_t MAX_STREAM_FRAME_BYTES = 64 << 10;
constexpr size_t MAX_SPAWN_BYTES = 4 << 20;

// Each direction of each command may have this much in flight before it must wait for credit.
constexpr uint32_t WINDOW = 512 << 10;
// An output frame uses this much credit beyond its length, which bounds a flood of tiny ones.
constexpr uint32_t FRAME_COST = 64;

constexpr size_t padded(size_t bytes) { return (bytes + 7) & ~size_t{7}; }

inline void appendFrame(std::string& out, FrameKind kind, uint32_t channel,
                        std::string_view payload) {
  FrameHeader header{channel, static_cast<uint32_t>(payload.size()), static_cast<uint8_t>(kind)};
  out.append(reinterpret_cast<const char*>(&header), sizeof header);
  out.append(payload);
  out.append(padded(payload.size()) - payload.size(), '\0');
}

// `fill` receives the builder of a new `Message`.
template <typename Message, typename Fill>
void appendMessage(std::string& out, uint32_t channel, Fill&& fill) {
  capnp::MallocMessageBuilder builder(64);
  fill(builder.initRoot<Message>());
  auto words = capnp::messageToFlatArray(builder);
  appendFrame(out, FrameKind::MESSAGE, channel, {words.asChars().begin(), words.asChars().size()});
}

struct Frame {
  FrameKind kind;
  uint32_t channel;
  std::string_view payload;

  capnp::FlatArrayMessageReader message() const {
    return capnp::FlatArrayMessageReader(
        kj::arrayPtr(reinterpret_cast<const capnp::word*>(payload.data()),
                     payload.size() / sizeof(capnp::word)));
  }
};

// Cuts a byte stream into frames, in a buffer that holds the largest allowed.
class FrameReader {
 public:
  explicit FrameReader(size_t maxPayload)
      : maxPayload(maxPayload), buffer(kj::heapArray<capnp::word>(maxPayload / 4 + 2)) {}

  // Where to read to. It invalidates the frames returned so far.
  kj::ArrayPtr<char> space() {
    auto chars = buffer.asChars();
    if (start > 0) std::memmove(chars.begin(), chars.begin() + start, filled - start);
    filled -= start;
    start = 0;
    return chars.slice(filled, chars.size());
  }
  void didRead(size_t bytes) { filled += bytes; }

  std::optional<Frame> next() {
    FrameHeader header{};
    if (filled - start < sizeof header) return std::nullopt;
    const char* frame = buffer.asChars().begin() + start;
    std::memcpy(&header, frame, sizeof header);
    size_t bytes = header.bytes;
    KJ_REQUIRE(bytes <= maxPayload, "a frame is too large", bytes);
    if (filled - start < sizeof header + padded(bytes)) return std::nullopt;
    start += sizeof header + padded(bytes);
    return Frame{
        static_cast<FrameKind>(header.kind), header.channel, {frame + sizeof header, bytes}};
  }

 private:
  size_t maxPayload;
  kj::Array<capnp::word> buffer;
  size_t start = 0;
  size_t filled = 0;
};

}  // namespace fcvm::link

#pragma once
// The host's end of the link. All that a guest says is parsed here, and none of it is trusted:
// whatever it sends, memory stays within a fixed amount for each running command.

#include <kj/async-io.h>

#include <deque>
#include <map>
#include <variant>
#include <vector>

#include "common/write_queue.h"
#include "guest/frame.h"

namespace fcvm {

constexpr size_t MAX_RUNNING_COMMANDS = 256;

struct CommandExit {
  uint8_t status = 0;
  uint8_t signal = 0;
  bool outOfMemory = false;
  std::string startError;
};

class GuestLink;

// Dropping a command that still runs kills its process group.
class GuestCommand {
 public:
  // The guest sends more only as the returned promises resolve. A rejection ends the command.
  using OutputHandler = kj::Function<kj::Promise<void>(link::FrameKind stream, Bytes bytes)>;

  GuestCommand(GuestLink& link, uint32_t channel, OutputHandler handler);
  GuestCommand(const GuestCommand&) = delete;
  ~GuestCommand() noexcept(false);

  // One at a time; `bytes` must outlast it. After the exit, input is dropped.
  kj::Promise<void> write(Bytes bytes);
  void closeStdin();
  void signal(int number);
  // Kills it, and stops listening. Its exit is then never reported.
  void abandon();
  // Resolves after all output has been handled.
  kj::Promise<CommandExit> whenExited() { return exited.addBranch(); }
  // Whether it is the handler, and not the guest, that the exit waits for.
  bool isDelivering() const { return delivering; }
  uint64_t outputBytes() const { return received; }

 private:
  friend class GuestLink;

  using Result = std::variant<CommandExit, kj::Exception>;

  struct Output {
    link::FrameKind stream;
    std::string bytes;
    uint32_t cost;
  };

  GuestCommand(GuestLink& link, uint32_t channel, OutputHandler handler,
               kj::PromiseFulfillerPair<CommandExit> result);
  void receive(const link::Frame& frame);
  void addInputCredit(uint32_t amount);
  void finish(Result ending);
  void reportOnceDelivered();
  void leaveLink();
  kj::Promise<void> deliver();

  GuestLink* link;  // Null once the guest has nothing more to say of this command.
  uint32_t channel;
  OutputHandler handler;
  std::deque<Output> output;
  uint64_t received = 0;
  uint32_t outputCredit = link::WINDOW;
  uint32_t creditToReturn = 0;
  uint32_t inputCredit = link::WINDOW;
  kj::Own<kj::PromiseFulfiller<void>> inputWaiter;
  bool delivering = false;
  std::optional<Result> result;
  kj::Own<kj::PromiseFulfiller<CommandExit>> exitFulfiller;
  kj::ForkedPromise<CommandExit> exited;
  kj::Promise<void> delivery = nullptr;
};

class GuestLink {
 public:
  GuestLink(kj::Own<kj::AsyncIoStream> stream, kj::Timer& timer);
  GuestLink(const GuestLink&) = delete;
  ~GuestLink() noexcept(false);

  // Opens a new session: the guest takes fresh randomness, the time, and this name.
  kj::Promise<void> greet(const std::string& hostname);
  // The guest does this before anything that is sent later.
  void setClock();
  // Resolves when no frame is in flight either way, so that a snapshot can be taken.
  kj::Promise<void> quiesce();

  kj::Own<GuestCommand> start(kj::FunctionParam<void(link::Spawn::Builder)> describe,
                              GuestCommand::OutputHandler handler);
  // Runs a command with no input, and drops its output.
  kj::Promise<CommandExit> run(const std::vector<std::string>& argv);

  // Resolves if the stream ends, and rejects if the guest breaks the protocol.
  kj::Promise<void> whenClosed() { return reading.addBranch(); }
  // Whether the guest has agreed to hold still for a snapshot.
  bool isQuiesced() const {
    return expectedAnswer == link::ToHost::QUIESCED && answerWaiter.get() == nullptr;
  }
  // Fails all that is pending, and all later calls, with `cause`.
  void abort(const kj::Exception& cause);

 private:
  friend class GuestCommand;

  template <typename Fill>
  void send(uint32_t channel, Fill&& fill) {
    link::appendMessage<link::ToGuest>(outgoing.tail(), channel, fill);
  }
  void sendCredit(uint32_t channel, uint32_t amount);
  kj::Promise<void> whenAnswered(link::ToHost::Which answer);
  bool isCongested() const;
  kj::Promise<void> read();
  void handle(const link::Frame& frame);
  void handleMessage(link::ToHost::Reader message, GuestCommand* command);

  kj::Own<kj::AsyncIoStream> stream;
  kj::Timer& timer;
  WriteQueue outgoing;
  link::FrameReader incoming{link::MAX_STREAM_FRAME_BYTES};
  uint32_t nextChannel = 1;
  std::map<uint32_t, GuestCommand*> commands;
  uint64_t strayBytes = 0;  // What the guest may still say of commands that were dropped.
  link::ToHost::Which expectedAnswer{};
  kj::Own<kj::PromiseFulfiller<void>> answerWaiter;
  kj::Maybe<kj::Exception> failure;
  kj::ForkedPromise<void> reading;
};

}  // namespace fcvm

#include "api/client.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "common/child.h"
#include "common/sockets.h"

namespace fcvm {
namespace {

// Nothing if no daemon is running.
std::optional<Fd> tryConnect(const Home& home) {
  std::optional<Fd> socket = tryConnectUnix(home.socket());
  if (socket || errno == ENOENT || errno == ECONNREFUSED) return socket;
  if (errno == EACCES) {
    fail(code::PERMISSION_DENIED, home.socket(),
         " is only for its owner; set FCVM_POOL_HOME to a folder of your own");
  }
  failIo("connect to", home.socket().native());
}

// Returns what the daemon had to say against starting, if anything.
std::optional<Failure> startDaemon(const Home& home) {
  makePrivateDirectory(home.state);
  Fd log = openFile(home.log(), O_WRONLY | O_CREAT | O_APPEND);
  Pipe announcement = makePipe();
  SpawnOptions options{.fds = {-1, log, log, announcement.writeEnd}, .newSession = true};
  if (home.config.parent_path() == home.state)
    options.environment = {text("FCVM_POOL_HOME=", home.state)};
  Child daemon = spawn({installedFile("fcvm-pool-daemon"), "--announce"}, options);
  announcement.writeEnd = nullptr;

  std::string complaint = readAll(announcement.readEnd);
  if (!complaint.empty()) {
    return describe(kj::Exception(kj::Exception::Type::FAILED, "", 0, kj::str(complaint)));
  }
  daemon.detach();
  return std::nullopt;
}

Fd connectOrStart(const Home& home) {
  using namespace std::chrono_literals;
  auto deadline = std::chrono::steady_clock::now() + 60s;
  for (bool started = false;;) {
    if (std::optional<Fd> socket = tryConnect(home)) return kj::mv(*socket);
    if (started || std::chrono::steady_clock::now() > deadline) {
      fail(code::DAEMON_UNAVAILABLE, "the daemon does not answer; see ", home.log());
    }
    std::optional<Failure> refusal = startDaemon(home);
    started = !refusal;
    if (started) continue;
    if (!refusal->is(code::DAEMON_RUNNING)) kj::throwFatalException(refusal->toException());
    std::this_thread::sleep_for(20ms);  // Another is starting, or stopping.
  }
}

class OutputServer final : public rpc::Output::Server {
 public:
  OutputServer(Execution::OutputHandler handler, kj::Own<kj::PromiseFulfiller<void>> finished)
      : handler(kj::mv(handler)), finished(kj::mv(finished)) {}

 private:
  kj::Promise<void> write(WriteContext context) override {
    auto piece = context.getParams();
    return kj::evalNow([&] { return handler(piece.getStream(), piece.getBytes()); })
        .catch_([this](kj::Exception&& cause) -> kj::Promise<void> {
          finished->reject(kj::cp(cause));
          return kj::mv(cause);
        });
  }
  kj::Promise<void> done(DoneContext /*context*/) override {
    finished->fulfill();
    return kj::READY_NOW;
  }

  Execution::OutputHandler handler;
  kj::Own<kj::PromiseFulfiller<void>> finished;
};

class ProgressServer final : public rpc::Progress::Server {
 public:
  explicit ProgressServer(kj::Function<void(kj::StringPtr)> handler) : handler(kj::mv(handler)) {}

 private:
  kj::Promise<void> report(ReportContext context) override {
    handler(context.getParams().getLine());
    return kj::READY_NOW;
  }

  kj::Function<void(kj::StringPtr)> handler;
};

}  // namespace

Client::Client(kj::AsyncIoContext& io, const Home& home) : Client(io, connectOrStart(home)) {}

Client::Client(kj::AsyncIoContext& io, Fd socket)
    : connection(asyncSocket(io, kj::mv(socket))), bootstrap(connection.bootstrap<rpc::Pool>()) {}

rpc::Fork::Client Client::fork(kj::StringPtr templateName) {
  auto request = bootstrap.forkRequest();
  request.setTemplateName(templateName);
  return request.send().getFork();
}

rpc::Fork::Client Client::find(kj::StringPtr fork) {
  auto request = bootstrap.findRequest();
  request.setFork(fork);
  return request.send().getFork();
}

void stopDaemon(kj::AsyncIoContext& io, const Home& home) {
  std::optional<Fd> socket = tryConnect(home);
  if (!socket) return;
  ucred daemon{};
  socklen_t size = sizeof daemon;
  getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &daemon, &size);
  Fd process(static_cast<int>(syscall(SYS_pidfd_open, daemon.pid, 0)));
  Client(io, kj::mv(*socket)).pool().stopRequest().send().wait(io.waitScope);
  pollfd exited{process, POLLIN, 0};
  if (process.get() >= 0) poll(&exited, 1, -1);
}

void setStrings(capnp::List<capnp::Text>::Builder list, const std::vector<std::string>& strings) {
  for (unsigned index = 0; index < strings.size(); ++index) {
    list.set(index, {strings[index].c_str(), strings[index].size()});
  }
}

kj::Promise<capnp::Response<rpc::Runner::RunResults>> run(rpc::Runner::Client fork,
                                                          const std::vector<std::string>& argv) {
  auto request = fork.runRequest();
  setStrings(request.getCommand().initArgv(argv.size()), argv);
  return request.send().attach(kj::mv(fork));
}

Execution::Execution(rpc::Runner::Client fork, rpc::Command::Reader command, bool hasStdin,
                     OutputHandler handler) {
  auto finished = kj::newPromiseAndFulfiller<void>();
  outputDone = kj::mv(finished.promise);
  auto request = fork.execRequest();
  request.setCommand(command);
  request.setHasStdin(hasStdin);
  request.setOutput(kj::heap<OutputServer>(kj::mv(handler), kj::mv(finished.fulfiller)));
  auto started = request.send();
  process = started.getProcess();
  if (hasStdin) input = started.getStdin();
}

kj::Promise<void> Execution::write(Bytes bytes) {
  auto request = input.writeRequest(capnp::MessageSize{bytes.size() / sizeof(capnp::word) + 8, 0});
  request.setBytes(bytes);
  return request.send();
}

kj::Promise<void> Execution::closeStdin() { return input.doneRequest().send().ignoreResult(); }

kj::Promise<void> Execution::signal(int number) {
  auto request = process.signalRequest();
  request.setNumber(number);
  return request.send().ignoreResult();
}

kj::Promise<capnp::Response<rpc::Process::WaitResults>> Execution::wait() {
  return process.waitRequest().send().then([this](capnp::Response<rpc::Process::WaitResults> exit) {
    return outputDone.then([exit = kj::mv(exit)]() mutable { return kj::mv(exit); });
  });
}

rpc::Progress::Client progressTo(kj::Function<void(kj::StringPtr line)> handler) {
  return kj::heap<ProgressServer>(kj::mv(handler));
}

}  // namespace fcvm

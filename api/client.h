#pragma once
// The C++ client. It is pool.capnp's own interface, with a connection and two conveniences:
//
//   kj::AsyncIoContext io = kj::setupAsyncIo();
//   fcvm::Client client(io, fcvm::Home::fromEnvironment());
//   fcvm::rpc::Fork::Client fork = client.fork("base");
//   auto result = fcvm::run(fork, {"uname", "-a"}).wait(io.waitScope);
//
// fcvm::describe() turns the exceptions that calls throw into a code and a message.

#include <vector>

#include "api/pool.capnp.h"
#include "common/error.h"
#include "common/home.h"
#include "common/rpc.h"

namespace fcvm {

// A daemon that a client starts closes this descriptor when it is ready, or writes its error there.
constexpr int ANNOUNCEMENT_FD = 3;

class Client {
 public:
  // Starts the home's daemon if none is running.
  Client(kj::AsyncIoContext& io, const Home& home);
  Client(kj::AsyncIoContext& io, Fd socket);

  rpc::Pool::Client& pool() { return bootstrap; }

  // These do not wait: calls on the result are pipelined, and fail if it does.
  rpc::Fork::Client fork(kj::StringPtr templateName);
  rpc::Fork::Client find(kj::StringPtr fork);

 private:
  RpcConnection connection;
  rpc::Pool::Client bootstrap;
};

// Returns when the home's daemon, if it has one, has ended its forks and exited.
void stopDaemon(kj::AsyncIoContext& io, const Home& home);

void setStrings(capnp::List<capnp::Text>::Builder list, const std::vector<std::string>& strings);

// Runs a command to its end, and collects its output.
kj::Promise<capnp::Response<rpc::Runner::RunResults>> run(rpc::Runner::Client fork,
                                                          const std::vector<std::string>& argv);

// A command whose streams flow while it runs. Dropping it kills the command.
class Execution {
 public:
  // The command waits while the returned promise does.
  using OutputHandler = kj::Function<kj::Promise<void>(rpc::Output::Stream stream, Bytes bytes)>;

  Execution(rpc::Runner::Client fork, rpc::Command::Reader command, bool hasStdin,
            OutputHandler handler);

  // Resolves when there is room for more.
  kj::Promise<void> write(Bytes bytes);
  kj::Promise<void> closeStdin();
  kj::Promise<void> signal(int number);
  // Resolves once the handler has had all of the output. Call it once.
  kj::Promise<capnp::Response<rpc::Process::WaitResults>> wait();

 private:
  kj::Promise<void> outputDone = nullptr;
  rpc::Process::Client process = nullptr;
  rpc::Input::Client input = nullptr;
};

// For the `progress` fields of requests.
rpc::Progress::Client progressTo(kj::Function<void(kj::StringPtr line)> handler);

}  // namespace fcvm

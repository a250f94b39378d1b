#pragma once

#include "pool/pool.h"

namespace fcvm {

// Serves pool.capnp on the home's socket.
class Server : private kj::TaskSet::ErrorHandler {
 public:
  explicit Server(Pool& pool);

  // Resolves when a caller has asked the daemon to stop.
  kj::Promise<void> whenAskedToStop() { return kj::mv(stopAsked.promise); }
  // Turns callers away, and resolves when every VM is gone and that has been reported.
  kj::Promise<void> stop();

 private:
  class Session;

  kj::Promise<void> acceptConnections();
  kj::Promise<void> serve(kj::Own<kj::AsyncIoStream> stream);
  void taskFailed(kj::Exception&& exception) override;

  Pool& pool;
  kj::Own<kj::ConnectionReceiver> listener;
  kj::PromiseFulfillerPair<void> stopAsked = kj::newPromiseAndFulfiller<void>();
  kj::PromiseFulfillerPair<void> stopDone = kj::newPromiseAndFulfiller<void>();
  kj::ForkedPromise<void> stopped = stopDone.promise.fork();
  kj::TaskSet connections{*this};
  kj::Promise<void> accepting;
};

}  // namespace fcvm

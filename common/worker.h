#pragma once

#include <kj/async.h>

#include <stop_token>
#include <thread>

namespace fcvm {

// Runs `work(stopToken)` on a thread of its own. Dropping the promise asks it to stop, and waits.
template <typename Work>
kj::Promise<void> inWorkerThread(Work work) {
  auto [promise, fulfiller] = kj::newPromiseAndCrossThreadFulfiller<void>();
  auto thread = kj::heap<std::jthread>(
      [work = kj::mv(work), &result = *fulfiller](const std::stop_token& stop) mutable {
        KJ_IF_MAYBE (exception, kj::runCatchingExceptions([&] { work(stop); })) {
          result.reject(kj::mv(*exception));
        } else {
          result.fulfill();
        }
      });
  // The outer attachment goes last.
  return promise.attach(kj::mv(thread)).attach(kj::mv(fulfiller));
}

}  // namespace fcvm

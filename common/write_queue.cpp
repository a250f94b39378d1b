#include "common/write_queue.h"

namespace fcvm {

std::string& WriteQueue::tail() {
  if (!flushing) {
    flushing = true;
    flushed = kj::evalLast([this] { return flush(); })
                  .catch_([this](kj::Exception&&) {
                    waiting.clear();
                    writing.clear();
                    flushing = false;
                  })
                  .fork();
  }
  return waiting;
}

kj::Promise<void> WriteQueue::whenFlushed() {
  if (!flushing) return kj::READY_NOW;
  return flushed.addBranch();
}

kj::Promise<void> WriteQueue::flush() {
  writing.clear();
  if (waiting.empty()) {
    flushing = false;
    return kj::READY_NOW;
  }
  writing.swap(waiting);
  return stream.write(writing.data(), writing.size()).then([this] { return flush(); });
}

}  // namespace fcvm

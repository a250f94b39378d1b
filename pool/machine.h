#pragma once
// What the scheduler needs of VMs and snapshots, so that its rules can be tested without any.

#include <kj/async.h>
#include <kj/refcount.h>
#include <sys/types.h>

#include <string>

#include "api/pool.capnp.h"

namespace fcvm {

struct MachineFacts {
  std::string id;
  pid_t supervisorPid = 0;
  pid_t vmmPid = 0;
  bool lazy = false;
};

class Machine {
 public:
  virtual ~Machine() noexcept(false) = default;

  virtual const MachineFacts& facts() const = 0;
  virtual rpc::Runner::Client runner() = 0;

  // Resolves when it has its own identity and can run commands.
  virtual kj::Promise<void> whenReady() = 0;
  // Never resolves; rejects with the cause.
  virtual kj::Promise<void> whenEnded() = 0;

  // Once ready: rehearses, so that a caller's first command is not the VM's first, and parks.
  // Dropping the promise cuts that short.
  virtual kj::Promise<void> rehearseAndPark() = 0;
  // A caller now waits for it, so it must stop yielding the CPU to others.
  virtual void hurry() = 0;
  // Readies it for a caller, parked or not. Does not wait.
  virtual void activate() = 0;

  // Resolves when nothing of it is left. Running commands fail with `cause`.
  virtual kj::Promise<void> destroy(const kj::Exception& cause) = 0;
};

// A snapshot that can be forked.
class Origin : public kj::Refcounted {
 public:
  enum Purpose { FOR_CALLER, AS_SPARE };

  // The host memory to set aside for the snapshot itself, and for each fork of it.
  virtual uint64_t sharedBytes() const = 0;
  virtual uint64_t bytesPerFork() const = 0;

  // Whether it holds its shared bytes, or is about to.
  virtual bool isResident() const = 0;
  // Makes it resident, and resolves when the load is complete.
  virtual kj::Promise<void> load() = 0;
  // Has no effect while a load is under way.
  virtual void unload() = 0;

  // Once resident: resolves when start() may be called, once.
  virtual kj::Promise<void> whenStartable(Purpose purpose) = 0;
  virtual kj::Own<Machine> start(Purpose purpose) = 0;
};

}  // namespace fcvm

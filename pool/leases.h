#pragma once
// Who holds which fork, and until when.

#include <optional>
#include <set>
#include <vector>

#include "common/error.h"
#include "pool/scheduler.h"

namespace fcvm {

using Labels = std::map<std::string, std::string>;

struct LeaseTerms {
  std::string templateName;
  std::string name;
  Labels labels;
};

class LeaseTable;

// Outlives its fork for as long as anyone refers to it, to tell them why the fork ended.
class Lease : public kj::Refcounted {
 public:
  Lease(LeaseTable& table, LeaseTerms terms, kj::Own<Scheduler::Hold> hold);

  const std::string& id() const { return facts.id; }
  bool wasHit() const { return hit; }
  // Throws the reason if the fork has ended.
  rpc::Runner::Client runner();

  // 0 means never.
  void expireAfter(uint64_t milliseconds);
  void detach() { detached = true; }
  bool isDetached() const { return detached; }

  // Resolves when the VM is gone. It goes on even if the promise is dropped.
  kj::Promise<void> release(const std::string& why);
  void describeTo(rpc::ForkInfo::Builder info) const;

 private:
  friend class LeaseTable;

  void end(const kj::Exception& cause);

  LeaseTable& table;
  LeaseTerms terms;
  kj::Own<Scheduler::Hold> hold;
  MachineFacts facts;
  bool hit;
  bool detached = false;
  kj::TimePoint granted;
  std::optional<kj::TimePoint> expiry;
  std::optional<Failure> ending;
  kj::ForkedPromise<void> gone = nullptr;
  kj::Promise<void> watching;
  kj::Promise<void> expiring = nullptr;
};

class LeaseTable : private kj::TaskSet::ErrorHandler {
 public:
  LeaseTable(kj::Timer& timer, Scheduler& scheduler) : timer(timer), scheduler(scheduler) {}

  // The template must have been offered to the scheduler.
  kj::Promise<kj::Own<Lease>> grant(LeaseTerms terms, kj::Duration patience);
  // By id, name, or the start of an id.
  Lease& find(const std::string& fork);
  // Those that have all of `labels`, oldest first.
  std::vector<Lease*> matching(const Labels& labels);

 private:
  friend class Lease;

  void remove(Lease& lease);
  void taskFailed(kj::Exception&& exception) override;

  kj::Timer& timer;
  Scheduler& scheduler;
  std::map<std::string, kj::Own<Lease>> leases;
  std::set<std::string> pendingNames;
  kj::TaskSet tasks{*this};
};

}  // namespace fcvm

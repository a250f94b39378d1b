#include "pool/leases.h"

#include <kj/debug.h>

#include <algorithm>

#include "common/units.h"
#include "snapshotter/store.h"

namespace fcvm {

Lease::Lease(LeaseTable& table, LeaseTerms terms, kj::Own<Scheduler::Hold> hold)
    : table(table),
      terms(kj::mv(terms)),
      hold(kj::mv(hold)),
      facts(this->hold->machine().facts()),
      hit(this->hold->wasHit()),
      granted(table.timer.now()),
      watching(this->hold->machine().whenEnded().eagerlyEvaluate([this](kj::Exception&& cause) {
        KJ_LOG(WARNING, "a fork ended", id(), describe(cause).line());
        end(cause);
      })) {}

rpc::Runner::Client Lease::runner() {
  if (ending) kj::throwFatalException(ending->toException());
  return hold->machine().runner();
}

void Lease::end(const kj::Exception& cause) {
  if (ending) return;
  ending = describe(cause);
  gone = hold->release(cause).fork();
}

void Lease::expireAfter(uint64_t milliseconds) {
  if (ending) kj::throwFatalException(ending->toException());
  expiry.reset();
  expiring = nullptr;
  if (milliseconds == 0) return;
  expiry = table.timer.now() + boundedMilliseconds(milliseconds);
  expiring = table.timer.atTime(*expiry)
                 .then([this] { table.tasks.add(release("its lease ran out")); })
                 .eagerlyEvaluate(nullptr);
}

kj::Promise<void> Lease::release(const std::string& why) {
  watching = nullptr;
  end(error(code::FORK_RELEASED, "fork ", id(), " is gone: ", why));
  table.remove(*this);
  return gone.addBranch();
}

void Lease::describeTo(rpc::ForkInfo::Builder info) const {
  kj::TimePoint now = table.timer.now();
  info.setId(id());
  info.setName(terms.name);
  info.setTemplateName(terms.templateName);
  info.setAgeMs((now - granted) / kj::MILLISECONDS);
  info.setDetached(detached);
  info.setHit(hit);
  info.setLazy(facts.lazy);
  if (expiry) info.setExpiresInMs(std::max<int64_t>((*expiry - now) / kj::MILLISECONDS, 1));
  if (ending) {
    info.setFailure(ending->line());
  } else {
    info.setVmmPid(facts.vmmPid);
    info.setSupervisorPid(facts.supervisorPid);
  }
  auto labels = info.initLabels(terms.labels.size());
  unsigned index = 0;
  for (const auto& [key, value] : terms.labels) {
    labels[index].setKey(key);
    labels[index++].setValue(value);
  }
}

kj::Promise<kj::Own<Lease>> LeaseTable::grant(LeaseTerms terms, kj::Duration patience) {
  std::string name = terms.name;
  if (!name.empty()) {
    requireValidName(name, "fork");
    auto hasName = [&name](const auto& entry) { return entry.second->terms.name == name; };
    if (leases.contains(name) || std::ranges::any_of(leases, hasName) ||
        !pendingNames.insert(name).second) {
      fail(code::NAME_TAKEN, "a fork is already named \"", name,
           "\"; release it or choose another name");
    }
  }
  auto freeName = kj::defer([this, name] { pendingNames.erase(name); });
  auto acquired = scheduler.acquire(terms.templateName, patience);
  return acquired
      .then([this, terms = kj::mv(terms)](kj::Own<Scheduler::Hold> hold) mutable {
        auto lease = kj::refcounted<Lease>(*this, kj::mv(terms), kj::mv(hold));
        leases.emplace(lease->id(), kj::addRef(*lease));
        return lease;
      })
      .attach(kj::mv(freeName));
}

Lease& LeaseTable::find(const std::string& fork) {
  std::vector<Lease*> candidates;
  for (auto& [id, lease] : leases) {
    if (fork.empty()) break;
    if (id == fork || lease->terms.name == fork) return *lease;
    if (id.starts_with(fork)) candidates.push_back(lease);
  }
  if (candidates.size() == 1) return *candidates.front();
  std::string shown = printable(fork.substr(0, 128));
  if (!candidates.empty()) {
    fail(code::BAD_REQUEST, candidates.size(), " forks have ids that start with \"", shown, '"');
  }
  fail(code::FORK_NOT_FOUND, "there is no fork \"", shown,
       "\"; it may have been released or its lease may have run out, see `fcvm-pool ls`");
}

std::vector<Lease*> LeaseTable::matching(const Labels& labels) {
  std::vector<Lease*> found;
  for (auto& [id, lease] : leases) {
    if (std::ranges::includes(lease->terms.labels, labels)) found.push_back(lease);
  }
  std::ranges::stable_sort(found, [](Lease* a, Lease* b) { return a->granted < b->granted; });
  return found;
}

void LeaseTable::remove(Lease& lease) {
  // Its own timer may be what is calling, so it is dropped a turn later.
  if (auto entry = leases.extract(lease.id())) {
    tasks.add(kj::evalLater([] {}).attach(kj::mv(entry.mapped())));
  }
}

void LeaseTable::taskFailed(kj::Exception&& exception) { KJ_LOG(ERROR, exception); }

}  // namespace fcvm

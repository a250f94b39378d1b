#pragma once

#include <list>
#include <map>

#include "pool/build_runner.h"
#include "pool/scheduler.h"
#include "pool/warm_snapshot.h"

namespace fcvm {

// The templates: builds them, loads them, and offers them to the scheduler.
class Catalog {
 public:
  Catalog(Site& site, Scheduler& scheduler) : site(site), scheduler(scheduler) {}

  // Resolves once the scheduler can serve `name`. That may first take a build: of `base`, or of a
  // template whose snapshot was saved on another platform.
  kj::Promise<void> prepare(const std::string& name, ProgressHandler progress);
  // Builds of one name run in turn, and each goes on only while somebody waits for it.
  kj::Promise<void> build(const std::string& name, kj::Own<stored::Recipe::Reader> recipe,
                          ProgressHandler progress);
  kj::Promise<void> warm(const std::string& name, SpareRange range, ProgressHandler progress);

  std::vector<std::string> names() const;
  void describeTo(const std::string& name, rpc::TemplateInfo::Builder info) const;
  // The recipe that a template has, or that `base` would get.
  kj::Own<stored::Recipe::Reader> recipeOf(const std::string& name) const;

 private:
  struct Entry {
    kj::Own<WarmSnapshot> warm;
    std::optional<SpareRange> spares;
    std::list<kj::Own<kj::PromiseFulfiller<void>>> turns;  // The front is the one at work.
  };
  class Turn;

  // Runs `work` when earlier work on this template has ended.
  kj::Promise<void> inTurn(const std::string& name, kj::Function<kj::Promise<void>()> work);
  kj::Promise<void> loadOrBuild(const std::string& name, ProgressHandler progress);
  kj::Promise<void> replace(const std::string& name, kj::Own<stored::Recipe::Reader> recipe,
                            const std::string& reuseImageOf, ProgressHandler progress);
  void offer(const std::string& name, const std::string& snapshot, bool mayStartEarly);
  bool isServing(const std::string& name);

  Site& site;
  Scheduler& scheduler;
  std::map<std::string, Entry> entries;
};

}  // namespace fcvm

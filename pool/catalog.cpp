#include "pool/catalog.h"

#include <set>

#include "common/error.h"
#include "snapshotter/recipe.h"

namespace fcvm {
namespace {

constexpr const char* BASE = "base";

}  // namespace

// A place in one template's queue. Leaving it, in any way, lets the next in.
class Catalog::Turn {
 public:
  Turn(Entry& entry, kj::Own<kj::PromiseFulfiller<void>> call)
      : turns(entry.turns), place(turns.insert(turns.end(), kj::mv(call))) {
    turns.front()->fulfill();
  }
  Turn(const Turn&) = delete;
  ~Turn() noexcept(false) {
    turns.erase(place);
    if (!turns.empty()) turns.front()->fulfill();
  }

 private:
  decltype(Entry::turns)& turns;
  decltype(Entry::turns)::iterator place;
};

kj::Promise<void> Catalog::inTurn(const std::string& name, kj::Function<kj::Promise<void>()> work) {
  auto called = kj::newPromiseAndFulfiller<void>();
  auto turn = kj::heap<Turn>(entries[name], kj::mv(called.fulfiller));
  return called.promise.then(kj::mv(work)).attach(kj::mv(turn)).eagerlyEvaluate(nullptr);
}

bool Catalog::isServing(const std::string& name) {
  auto entry = entries.find(name);
  return entry != entries.end() && entry->second.warm.get() != nullptr &&
         entry->second.warm->suits(site.host());
}

kj::Own<stored::Recipe::Reader> Catalog::recipeOf(const std::string& name) const {
  if (auto record = site.store.findTemplate(name); record.get() != nullptr) {
    return capnp::clone(record->getRecipe());
  }
  if (name == BASE) return makeRecipe(std::string(BASE_IMAGE), 0, 0, 0);
  fail(code::TEMPLATE_NOT_FOUND, "there is no template named \"", name,
       "\"; list them with `fcvm-pool templates`, or make it with `fcvm-pool build ", name,
       " --image rootfs:DIR`");
}

kj::Promise<void> Catalog::prepare(const std::string& name, ProgressHandler progress) {
  if (isServing(name)) return kj::READY_NOW;
  // A name that is unknown, and not being built, must leave no entry behind.
  if (!entries.contains(name)) recipeOf(name);
  return inTurn(name,
                [this, name, progress = kj::mv(progress)]() mutable {
                  return loadOrBuild(name, kj::mv(progress));
                })
      .catch_(
          [name](kj::Exception&& cause) { kj::throwFatalException(blameTemplate(name, cause)); });
}

kj::Promise<void> Catalog::loadOrBuild(const std::string& name, ProgressHandler progress) {
  if (isServing(name)) return kj::READY_NOW;
  auto buildAndLoad = [&](const std::string& why, const std::string& reuseImageOf) {
    auto recipe = recipeOf(name);
    progress(text("building template \"", name, "\": ", why));
    return replace(name, kj::mv(recipe), reuseImageOf, kj::mv(progress)).then([this, name] {
      if (!isServing(name)) offer(name, site.store.findTemplate(name)->getSnapshot(), true);
    });
  };
  auto record = site.store.findTemplate(name);
  if (record.get() == nullptr) return buildAndLoad("this is its first use", "");

  std::string id = record->getSnapshot();
  Snapshot snapshot(site.store.snapshotFolder(id));
  if (auto change =
          platformMismatch(snapshot.manifest().getPlatform(), site.host().getPlatform())) {
    return buildAndLoad(*change, id);
  }
  // After a failed load, this one is tried again, but no fork starts on the hope that it works.
  WarmSnapshot* previous = entries[name].warm.get();
  bool failedBefore = previous != nullptr && previous->hasFailed();
  offer(name, id, !failedBefore);
  return kj::READY_NOW;
}

void Catalog::offer(const std::string& name, const std::string& snapshot, bool mayStartEarly) {
  Entry& entry = entries[name];
  entry.warm = kj::refcounted<WarmSnapshot>(site, name, snapshot, mayStartEarly);
  scheduler.offer(name, kj::addRef(*entry.warm), entry.spares.value_or(site.config.spares));
}

kj::Promise<void> Catalog::build(const std::string& name, kj::Own<stored::Recipe::Reader> recipe,
                                 ProgressHandler progress) {
  requireValidName(name, "template");
  return inTurn(name, [this, name, recipe = kj::mv(recipe), progress = kj::mv(progress)]() mutable {
    return replace(name, kj::mv(recipe), "", kj::mv(progress));
  });
}

kj::Promise<void> Catalog::replace(const std::string& name, kj::Own<stored::Recipe::Reader> recipe,
                                   const std::string& reuseImageOf, ProgressHandler progress) {
  auto built = buildSnapshot(site, *recipe, reuseImageOf, kj::mv(progress));
  return built.then([this, name, recipe = kj::mv(recipe)](const std::string& id) {
    std::string previous;
    // A damaged record is what some builds are there to replace.
    kj::runCatchingExceptions([&] {
      auto record = site.store.findTemplate(name);
      if (record.get() != nullptr) previous = record->getSnapshot();
    });
    site.store.setTemplate(name, id, *recipe);

    Entry& entry = entries[name];
    if (entry.warm.get() != nullptr) {
      entry.warm->retire();
      offer(name, id, true);
    } else if (!previous.empty()) {
      site.store.remove(previous);
    }
  });
}

kj::Promise<void> Catalog::warm(const std::string& name, SpareRange range,
                                ProgressHandler progress) {
  return prepare(name, kj::mv(progress)).then([this, name, range] {
    Entry& entry = entries[name];
    auto parked = scheduler.keepSpares(name, range);
    entry.spares = range;
    return parked.then([warm = kj::addRef(*entry.warm)]() mutable {
      return warm->load().attach(kj::addRef(*warm));
    });
  });
}

std::vector<std::string> Catalog::names() const {
  std::vector<std::string> stored = site.store.templateNames();
  std::set<std::string> all(stored.begin(), stored.end());
  all.insert(BASE);
  for (const auto& [name, entry] : entries) {
    if (!entry.turns.empty()) all.insert(name);
  }
  return {all.begin(), all.end()};
}

void Catalog::describeTo(const std::string& name, rpc::TemplateInfo::Builder info) const {
  using State = rpc::TemplateInfo::State;
  auto entry = entries.find(name);
  bool known = entry != entries.end();
  SpareRange spares =
      known ? entry->second.spares.value_or(site.config.spares) : site.config.spares;
  info.setName(name);
  info.setMinSpares(spares.min);
  info.setMaxSpares(spares.max);
  info.setParkedSpares(scheduler.parkedSpares(name));
  try {
    auto record = site.store.findTemplate(name);
    if (record.get() != nullptr) {
      info.setSnapshot(record->getSnapshot());
      info.setState(State::COLD);
    } else if (known && !entry->second.turns.empty()) {
      info.setState(State::BUILDING);
      return;
    }
    auto recipe = recipeOf(name);
    auto shown = info.initRecipe();
    shown.setImage(recipe->getImage());
    shown.setWarmup(recipe->getWarmup());
    shown.setCpus(recipe->getCpus());
    shown.setMemoryBytes(recipe->getMemoryBytes());
    shown.setDiskBytes(recipe->getDiskBytes());
    if (known && entry->second.warm.get() != nullptr) entry->second.warm->describeTo(info);
  } catch (const kj::Exception& cause) {
    info.setState(State::FAILED);
    info.setFailure(describe(cause).line());
  }
}

}  // namespace fcvm

#include "api/server.h"

#include <jemalloc/jemalloc.h>
#include <kj/debug.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/rpc.h"
#include "common/sockets.h"
#include "common/units.h"
#include "snapshotter/recipe.h"

namespace fcvm {
namespace {

constexpr size_t MAX_LABELS = 64;
constexpr size_t MAX_LABEL_BYTES = 1024;

Labels toLabels(capnp::List<rpc::Label>::Reader list) {
  if (list.size() > MAX_LABELS)
    fail(code::LIMIT_EXCEEDED, "a fork has at most ", MAX_LABELS, " labels");
  Labels labels;
  for (auto label : list) {
    if (label.getKey().size() == 0) fail(code::BAD_REQUEST, "a label needs a key");
    if (label.getKey().size() + label.getValue().size() > MAX_LABEL_BYTES) {
      fail(code::LIMIT_EXCEEDED, "a label has at most ", MAX_LABEL_BYTES, " bytes");
    }
    auto [entry, added] = labels.emplace(label.getKey(), label.getValue());
    if (!added && entry->second != label.getValue().cStr()) {
      fail(code::BAD_REQUEST, "the label \"", printable(entry->first), "\" is given two values");
    }
  }
  return labels;
}

// `request` is anything with a `progress` field.
template <typename Request>
ProgressHandler progressOf(Request request) {
  if (!request.hasProgress()) return [](const std::string&) {};
  return [listener = request.getProgress()](const std::string& line) mutable {
    auto report = listener.reportRequest();
    report.setLine(line);
    report.send().detach([](kj::Exception&&) {});
  };
}

uint64_t heapStatistic(const char* name) {
  uint64_t refresh = 1;
  mallctl("epoch", nullptr, nullptr, &refresh, sizeof refresh);
  size_t value = 0;
  size_t size = sizeof value;
  mallctl(name, &value, &size, nullptr, 0);
  return value;
}

class ForkServer final : public CancellableServer<rpc::Fork> {
 public:
  enum Role { OWNER, VISITOR };

  ForkServer(kj::Own<Lease> lease, Role role) : lease(kj::mv(lease)), role(role) {}
  ForkServer(const ForkServer&) = delete;
  ~ForkServer() {
    if (role == OWNER && !lease->isDetached())
      std::ignore = lease->release("its owner let go of it");
  }

 private:
  // The supervisor does the work; its capabilities pass through to the caller.
  kj::Promise<void> exec(ExecContext context) override {
    auto given = context.getParams();
    auto request = lease->runner().execRequest(given.totalSize());
    request.setCommand(given.getCommand());
    request.setHasStdin(given.getHasStdin());
    if (given.hasOutput()) request.setOutput(given.getOutput());
    return context.tailCall(kj::mv(request));
  }

  kj::Promise<void> run(RunContext context) override {
    auto given = context.getParams();
    auto request = lease->runner().runRequest(given.totalSize());
    request.setCommand(given.getCommand());
    request.setStdin(given.getStdin());
    return context.tailCall(kj::mv(request));
  }

  kj::Promise<void> release(ReleaseContext /*context*/) override {
    return lease->release("it was released");
  }

  kj::Promise<void> renew(RenewContext context) override {
    lease->expireAfter(context.getParams().getTtlMs());
    lease->detach();
    return kj::READY_NOW;
  }

  kj::Promise<void> inspect(InspectContext context) override {
    lease->describeTo(context.getResults().initInfo());
    return kj::READY_NOW;
  }

  kj::Own<Lease> lease;
  Role role;
};

}  // namespace

class Server::Session final : public CancellableServer<rpc::Pool> {
 public:
  explicit Session(fcvm::Server& server) : server(server), pool(server.pool) {}

  // Calls that are pipelined on a fork would keep it queued after its caller has gone.
  void hangUp() { pendingForks.cancel("the caller has gone"); }

 private:
  kj::Promise<void> fork(ForkContext context) override {
    auto options = context.getParams().getOptions();
    LeaseTerms terms{context.getParams().getTemplateName(), options.getName(),
                     toLabels(options.getLabels())};
    auto prepared = pool.catalog.prepare(terms.templateName, progressOf(options));
    auto forked = prepared.then([this, context, options, terms = kj::mv(terms)]() mutable {
      return pool.leases.grant(kj::mv(terms), boundedMilliseconds(options.getWaitMs()))
          .then([context, options](kj::Own<Lease> lease) mutable {
            lease->expireAfter(options.getTtlMs());
            if (options.getDetach()) lease->detach();
            auto results = context.getResults(capnp::MessageSize{8, 1});
            results.setId(lease->id());
            results.setHit(lease->wasHit());
            results.setFork(kj::heap<ForkServer>(kj::mv(lease), ForkServer::OWNER));
          });
    });
    return pendingForks.wrap(kj::mv(forked));
  }

  kj::Promise<void> find(FindContext context) override {
    Lease& lease = pool.leases.find(context.getParams().getFork());
    context.getResults().setFork(kj::heap<ForkServer>(kj::addRef(lease), ForkServer::VISITOR));
    return kj::READY_NOW;
  }

  kj::Promise<void> list(ListContext context) override {
    std::vector<Lease*> leases = pool.leases.matching({});
    auto forks = context.getResults().initForks(leases.size());
    for (unsigned index = 0; index < leases.size(); ++index)
      leases[index]->describeTo(forks[index]);
    return kj::READY_NOW;
  }

  kj::Promise<void> releaseAll(ReleaseAllContext context) override {
    std::vector<Lease*> leases = pool.leases.matching(toLabels(context.getParams().getLabels()));
    auto ids = context.getResults().initIds(leases.size());
    auto releases = kj::heapArrayBuilder<kj::Promise<void>>(leases.size());
    for (Lease* lease : leases) {
      ids.set(releases.size(), lease->id());
      releases.add(lease->release("it was released"));
    }
    return kj::joinPromises(releases.finish());
  }

  kj::Promise<void> templates(TemplatesContext context) override {
    std::vector<std::string> names = pool.catalog.names();
    auto list = context.getResults().initTemplates(names.size());
    for (unsigned index = 0; index < names.size(); ++index)
      pool.catalog.describeTo(names[index], list[index]);
    return kj::READY_NOW;
  }

  kj::Promise<void> build(BuildContext context) override {
    std::string name = context.getParams().getName();
    auto wanted = context.getParams().getRecipe();
    auto had = wanted.getImage().size() == 0 ? pool.catalog.recipeOf(name)
                                             : makeRecipe(wanted.getImage(), 0, 0, 0);
    auto either = [](auto given, auto otherwise) { return given != 0 ? given : otherwise; };
    auto recipe = makeRecipe(had->getImage(), either(wanted.getCpus(), had->getCpus()),
                             either(wanted.getMemoryBytes(), had->getMemoryBytes()),
                             either(wanted.getDiskBytes(), had->getDiskBytes()),
                             wanted.getWarmup().size() > 0 ? wanted.getWarmup() : had->getWarmup());
    return pool.catalog.build(name, kj::mv(recipe), progressOf(context.getParams()));
  }

  kj::Promise<void> warm(WarmContext context) override {
    auto request = context.getParams();
    SpareRange range{request.getMinSpares(),
                     std::max(request.getMinSpares(), request.getMaxSpares())};
    if (range.min > pool.site.config.maxForks) {
      fail(code::POOL_FULL, range.min, " spares are more than `max_forks`, which is ",
           pool.site.config.maxForks);
    }
    return pool.catalog.warm(request.getTemplateName(), range, progressOf(request));
  }

  kj::Promise<void> stats(StatsContext context) override {
    auto stats = context.getResults().initStats();
    stats.setDaemonPid(getpid());
    kj::runCatchingExceptions([&] {
      Host::Reader host = pool.site.host();
      stats.setVmm(nameOf(host.getPlatform().getVmm()));
      stats.setJailed(host.getJailed());
      stats.setPager(host.getPagerObstacle().size() == 0);
    });
    stats.setCgroups(pool.site.cgroups.isAvailable());

    Scheduler::Totals totals = pool.scheduler.totals();
    stats.setForks(pool.leases.matching({}).size());
    stats.setParkedSpares(totals.parked);
    stats.setQueued(totals.queued);
    stats.setBudgetBytes(pool.site.config.capacity().bytes);
    stats.setReservedBytes(totals.reservedBytes);
    stats.setHits(totals.hits);
    stats.setMisses(totals.misses);

    const PagerCounters& pages = pool.site.counters.get();
    stats.setPageFaults(pages.faults);
    stats.setZeroPages(pages.zeroPages);
    stats.setCopiedPages(pages.copiedPages);
    stats.setPremappedPages(pages.premappedPages);
    stats.setHeapAllocatedBytes(heapStatistic("stats.allocated"));
    stats.setHeapResidentBytes(heapStatistic("stats.resident"));
    return kj::READY_NOW;
  }

  kj::Promise<void> stop(StopContext /*context*/) override {
    server.stopAsked.fulfiller->fulfill();
    return server.stopped.addBranch();
  }

  fcvm::Server& server;
  Pool& pool;
  kj::Canceler pendingForks;
};

Server::Server(Pool& pool)
    : pool(pool),
      listener(
          pool.site.io.lowLevelProvider->wrapListenSocketFd(listenUnix(pool.site.home.socket()))),
      accepting(acceptConnections().eagerlyEvaluate(nullptr)) {}

kj::Promise<void> Server::acceptConnections() {
  return kj::evalNow([this] { return listener->accept(); })
      .then(
          [this](kj::Own<kj::AsyncIoStream> stream) -> kj::Promise<void> {
            connections.add(kj::evalNow([&] { return serve(kj::mv(stream)); }));
            return kj::READY_NOW;
          },
          [this](kj::Exception&& cause) {
            // Most likely out of descriptors, which passes.
            KJ_LOG(WARNING, "cannot accept a connection", cause.getDescription());
            return pool.site.timer.afterDelay(100 * kj::MILLISECONDS);
          })
      .then([this] { return acceptConnections(); });
}

kj::Promise<void> Server::serve(kj::Own<kj::AsyncIoStream> stream) {
  ucred peer{};
  unsigned size = sizeof peer;
  stream->getsockopt(SOL_SOCKET, SO_PEERCRED, &peer, &size);
  auto owned = kj::heap<Session>(*this);
  Session& session = *owned;
  rpc::Pool::Client capability = kj::mv(owned);
  auto refusal =
      error(code::PERMISSION_DENIED, "this daemon serves only its owner, uid ", geteuid());
  auto connection = kj::heap<RpcConnection>(
      kj::mv(stream),
      peer.uid == geteuid() ? kj::cp(capability) : rpc::Pool::Client(kj::mv(refusal)));
  auto disconnected = connection->whenDisconnected().then([&session] { session.hangUp(); });
  return disconnected.attach(kj::mv(connection), kj::mv(capability));
}

kj::Promise<void> Server::stop() {
  accepting = nullptr;
  listener = nullptr;
  unlink(pool.site.home.socket().c_str());
  for (Lease* lease : pool.leases.matching({}))
    std::ignore = lease->release("the daemon was stopped");
  return pool.scheduler.close().then([this] {
    stopDone.fulfiller->fulfill();
    return pool.site.timer.afterDelay(1 * kj::MILLISECONDS);  // For the replies to go out.
  });
}

void Server::taskFailed(kj::Exception&& exception) { KJ_LOG(WARNING, exception); }

}  // namespace fcvm

#pragma once

#include "common/child.h"
#include "common/rpc.h"
#include "pool/machine.h"
#include "pool/site.h"
#include "pool/supervisor/supervisor.capnp.h"
#include "snapshotter/snapshot.h"

namespace fcvm {

// The daemon's handle on one supervisor process, and through it on one VM.
class SupervisedVm final : public Machine {
 public:
  struct Memory {
    int shared;  // -1 while it is still loading.
    int pageMap;
  };

  SupervisedVm(Site& site, const Snapshot& snapshot, Memory memory, Origin::Purpose purpose);

  const MachineFacts& facts() const override { return known; }
  rpc::Runner::Client runner() override { return supervisor; }
  kj::Promise<void> whenReady() override { return ready.addBranch(); }
  kj::Promise<void> whenEnded() override;
  kj::Promise<void> rehearseAndPark() override;
  void hurry() override;
  void activate() override;
  kj::Promise<void> destroy(const kj::Exception& cause) override;

 private:
  Child spawnSupervisor(const Snapshot& snapshot, Memory memory, int socket);
  kj::Promise<void> rehearse(std::initializer_list<capnp::Text::Reader> argv);
  kj::Promise<void> explainLoss(kj::Promise<void> call);
  void applyPriority() const;
  kj::Promise<void> removeCgroup(int attemptsLeft);

  Site& site;
  MachineFacts known;
  bool background;
  bool everInBackground;
  Cgroup cgroup;
  std::pair<Fd, Fd> sockets;
  Child process;
  kj::ForkedPromise<ChildExit> exited;
  kj::Own<RpcConnection> connection;
  Supervisor::Client supervisor;
  kj::ForkedPromise<void> ready = nullptr;
  kj::Promise<void> activation = nullptr;
};

}  // namespace fcvm

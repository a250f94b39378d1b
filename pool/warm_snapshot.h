#pragma once

#include "pool/machine.h"
#include "pool/site.h"
#include "snapshotter/snapshot.h"

namespace fcvm {

// A snapshot in use. Its memory starts loading at once, and until that is complete a few callers
// get forks that page from its files; the rest wait, and then share.
class WarmSnapshot final : public Origin {
 public:
  WarmSnapshot(Site& site, std::string templateName, std::string id, bool mayStartEarly);
  ~WarmSnapshot() noexcept(false) override;

  uint64_t sharedBytes() const override;
  uint64_t bytesPerFork() const override;
  kj::Promise<kj::Own<Machine>> start(Purpose purpose) override;

  stored::Manifest::Reader manifest() const { return snapshot.manifest(); }
  // Whether it can go on serving on `host`.
  bool suits(Host::Reader host) const;
  bool hasFailed() const { return failure != nullptr; }
  kj::Promise<void> whenLoaded() { return loading.addBranch(); }
  void describeTo(rpc::TemplateInfo::Builder info) const;
  // Its files go when the last fork of it does.
  void retire() { retired = true; }

 private:
  kj::Promise<void> load();
  kj::Own<Machine> startOn(int sharedMemory, Purpose purpose);

  Site& site;
  std::string templateName;
  std::string snapshotId;
  Snapshot snapshot;
  bool paged;
  uint64_t nonZeroBytes;
  Fd pageMap;
  Fd memory;  // The loading thread's, until `loaded`.
  bool loaded = false;
  bool retired = false;
  unsigned lazyForksLeft;
  kj::Maybe<kj::Exception> failure;
  kj::ForkedPromise<void> loading;
};

// Adds the template's name, and the remedy, to an error about its snapshot.
kj::Exception blameTemplate(const std::string& name, const kj::Exception& cause);

}  // namespace fcvm

#pragma once

#include "pool/machine.h"
#include "pool/site.h"
#include "snapshotter/snapshot.h"

namespace fcvm {

// A snapshot in use. While its memory is loading, a few callers
// get forks that page from its files; the rest wait, and then share.
class WarmSnapshot final : public Origin {
 public:
  WarmSnapshot(Site& site, std::string templateName, std::string id, bool mayStartEarly);
  ~WarmSnapshot() noexcept(false) override;

  uint64_t sharedBytes() const override;
  uint64_t bytesPerFork() const override;
  bool isResident() const override { return state == LOADING || state == LOADED; }
  kj::Promise<void> load() override;
  void unload() override;
  kj::Promise<void> whenStartable(Purpose purpose) override;
  kj::Own<Machine> start(Purpose purpose) override;

  stored::Manifest::Reader manifest() const { return snapshot.manifest(); }
  // Whether it can go on serving on `host`.
  bool suits(Host::Reader host) const;
  bool hasFailed() const { return state == FAILED; }
  void describeTo(rpc::TemplateInfo::Builder info) const;
  // Its files go when the last fork of it does.
  void retire() { retired = true; }

 private:
  enum State { COLD, LOADING, LOADED, FAILED };

  Site& site;
  std::string templateName;
  std::string snapshotId;
  Snapshot snapshot;
  bool paged;
  bool jailed;
  bool mayStartEarly;
  uint64_t nonZeroBytes;
  Fd pageMap;
  Fd memory;  // The loading thread's, while LOADING.
  State state = COLD;
  bool retired = false;
  unsigned lazyForksLeft = 0;
  kj::Maybe<kj::Exception> failure;
  kj::ForkedPromise<void> loading = nullptr;
};

// Adds the template's name, and the remedy, to an error about its snapshot.
kj::Exception blameTemplate(const std::string& name, const kj::Exception& cause);

}  // namespace fcvm

#pragma once

#include <kj/async-io.h>

#include "common/home.h"
#include "memfd/counters.h"
#include "pool/cgroups.h"
#include "pool/config.h"
#include "snapshotter/store.h"

namespace fcvm {

// What every part of the daemon works with: its home, its settings, and the machine that it is on.
class Site {
 public:
  // The caller must hold the home's lock.
  Site(kj::AsyncIoContext& io, Home where);

  // Probes again if the settings or the VMM's program have changed, or if the last probe failed.
  // Valid until the next call.
  Host::Reader host();

  kj::AsyncIoContext& io;
  kj::Timer& timer;
  const Home home;
  Config config;
  const Store store;
  const CgroupTree cgroups;
  const Fd countersFd = SharedCounters::create();
  const SharedCounters counters{countersFd};

 private:
  kj::Own<Host::Reader> probed;
  HostOptions probedWith;
  std::filesystem::file_time_type programTime;
};

}  // namespace fcvm

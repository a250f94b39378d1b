#pragma once

#include "pool/catalog.h"
#include "pool/leases.h"

namespace fcvm {

// The daemon's parts, in the order that they depend on each other.
struct Pool {
  Pool(kj::AsyncIoContext& io, Home home)
      : site(io, kj::mv(home)),
        scheduler(site.timer, site.config.capacity()),
        catalog(site, scheduler),
        leases(site.timer, scheduler) {}

  Site site;
  Scheduler scheduler;
  Catalog catalog;
  LeaseTable leases;
};

}  // namespace fcvm

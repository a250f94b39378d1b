#pragma once
// Finds out what this machine can do, by trying it.

#include <optional>
#include <string>

#include "snapshotter/vmm/host.capnp.h"

namespace fcvm {

using VmmKind = stored::Platform::Vmm;

// "firecracker", "qemu-kvm" or "qemu-tcg".
const char* nameOf(VmmKind kind);
std::optional<VmmKind> vmmNamed(std::string_view name);

struct HostOptions {
  std::optional<VmmKind> vmm = {};  // By default, the best that works.
  bool jail = true;
  bool pager = true;

  bool operator==(const HostOptions&) const = default;
};

// Throws `vmm_unavailable` or `jail_unavailable`, with the remedy.
kj::Own<Host::Reader> probeHost(const HostOptions& options);

// Why it cannot be used, or nothing if it can.
std::optional<std::string> kvmObstacle();
std::optional<std::string> firecrackerObstacle();
// Why `version` of Firecracker cannot work, or nothing if it can.
std::optional<std::string> firecrackerVersionObstacle(const std::string& version);

// How `host` differs from where a snapshot was `saved`, or nothing if the snapshot can run.
std::optional<std::string> platformMismatch(stored::Platform::Reader saved,
                                            stored::Platform::Reader host);

}  // namespace fcvm

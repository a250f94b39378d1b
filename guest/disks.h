#pragma once
// The drives of every guest, in the order that it finds them: /dev/vda, /dev/vdb and so on.

#include <array>
#include <cstdint>

namespace fcvm::guest {

enum Drive : uint8_t {
  IMAGE,    // squashfs, the overlay's lower layer
  MODULES,  // squashfs, the kernel's module tree
  WORK,     // ext4, the overlay's upper layer; read-only, and written through dm-snapshot
  SCRATCH,  // that dm-snapshot's store: all that this one fork has written
  // Neither VMM can add a drive to a running guest, so tiny unmounted ones hold places.
  READ_ONLY_PLACEHOLDER,
  WRITABLE_PLACEHOLDER,
  DRIVE_COUNT
};

constexpr std::array<const char*, DRIVE_COUNT> DRIVE_NAMES = {"image",   "modules", "work",
                                                              "scratch", "ro0",     "rw0"};

constexpr bool isWritable(int drive) { return drive == SCRATCH || drive == WRITABLE_PLACEHOLDER; }

}  // namespace fcvm::guest

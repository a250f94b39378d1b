#pragma once

#include <string>

#include "snapshotter/snapshot.capnp.h"

namespace fcvm {

constexpr std::string_view BASE_IMAGE = "builtin:base";
constexpr std::string_view ROOTFS_PREFIX = "rootfs:";

// Fills in defaults for the numbers that are 0. Throws `bad_request` for what cannot be built.
kj::Own<stored::Recipe::Reader> makeRecipe(const std::string& image, uint32_t cpus,
                                           uint64_t memoryBytes, uint64_t diskBytes,
                                           const std::string& warmup = "");

}  // namespace fcvm

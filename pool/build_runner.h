#pragma once

#include "pool/site.h"

namespace fcvm {

using ProgressHandler = kj::Function<void(const std::string& line)>;

// Runs the builder program, and resolves to the id of the snapshot that it committed. If that
// fails or is cancelled, nothing is left. `reuseImageOf` is as in build.capnp, or empty.
kj::Promise<std::string> buildSnapshot(Site& site, stored::Recipe::Reader recipe,
                                       const std::string& reuseImageOf, ProgressHandler progress);

}  // namespace fcvm

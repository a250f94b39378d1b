#include "pool/site.h"

namespace fcvm {

Site::Site(kj::AsyncIoContext& io, Home where)
    : io(io),
      timer(io.provider->getTimer()),
      home(kj::mv(where)),
      config(loadConfig(home.config)),
      store(home.store()),
      cgroups(home.state) {
  store.sweep();
  std::filesystem::remove_all(home.scratch());
  makePrivateDirectory(home.scratch());
}

Host::Reader Site::host() {
  auto timeOfProgram = [this] {
    std::error_code missingCountsAsChanged;
    return std::filesystem::last_write_time(probed->getProgram().cStr(), missingCountsAsChanged);
  };
  if (probed.get() == nullptr || probedWith != config.host || programTime != timeOfProgram()) {
    probed = probeHost(config.host);
    probedWith = config.host;
    programTime = timeOfProgram();
  }
  return *probed;
}

}  // namespace fcvm

#pragma once

#include "snapshotter/vmm/vmm.h"

namespace fcvm {

class Qemu final : public Vmm {
 public:
  Qemu(kj::AsyncIoContext& io, VmmSpec spec);

  void start(kj::FunctionParam<void()> whenMapped) override;
  kj::Own<kj::AsyncIoStream> connectGuest() override;
  void save() override;
  kj::Promise<void> park() override;
  void unpark() override;

  // Writes the state, RAM included, that RESTORE_NATIVE loads.
  void saveNative(int file);

 private:
  Qemu(kj::AsyncIoContext& io, VmmSpec spec, std::pair<Fd, Fd> control, std::pair<Fd, Fd> guest);
  std::vector<std::string> arguments() const;

  // `arguments` is a JSON object.
  void send(const char* command, const std::string& arguments = "{}");
  // Reads the monitor until every command is answered and, if asked, a migration has completed.
  enum Awaited { REPLIES, MIGRATION };
  kj::Promise<void> whenSettled(Awaited awaited = REPLIES);

  int monitorFd;
  kj::Own<kj::AsyncCapabilityStream> monitor;
  LineReader replies;
  unsigned unanswered = 0;
  Fd guest;
};

}  // namespace fcvm

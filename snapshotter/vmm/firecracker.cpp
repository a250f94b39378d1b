#include "snapshotter/vmm/firecracker.h"

#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "common/units.h"
#include "guest/frame.h"

namespace fcvm {
namespace {

using Json = nlohmann::json;

// Relative, so that each clone has its own although snapshots store the second.
constexpr const char* API_SOCKET = "api.sock";
constexpr const char* VSOCK_SOCKET = "vsock.sock";

}  // namespace

Firecracker::Firecracker(kj::AsyncIoContext& io, VmmSpec spec) : Vmm(io, kj::mv(spec)) {
  launchProcess({"--api-sock", API_SOCKET, "--level", "Error"},
                {.hold = true, .needsFolder = true});
}

kj::Promise<kj::Own<kj::AsyncIoStream>> Firecracker::connect(const char* name) {
  if (auto socket = tryConnectUnix(process().inFolder(name)))
    return asyncSocket(io, kj::mv(*socket));
  return afterDelay(io, 1 * kj::MILLISECONDS).then([this, name] { return connect(name); });
}

kj::Promise<void> Firecracker::request(const char* method, const std::string& path,
                                       const std::string& json) {
  auto message =
      kj::str(method, ' ', path, " HTTP/1.1\r\nContent-Length: ", json.size(), "\r\n\r\n", json);
  auto written = api->write(message.begin(), message.size());
  return written.attach(kj::mv(message))
      .then([this] { return readBody(0); })
      .then([path](const std::string& body) {
        // Each of our requests succeeds with no content.
        if (body.empty()) return;
        fail(code::VMM_FAILED, "Firecracker refused ", path, ": ",
             printable(Json::parse(body).value("fault_message", "")));
      });
}

kj::Promise<std::string> Firecracker::readBody(size_t length) {
  return replies->next().then([this, length](std::optional<std::string> line) {
    constexpr std::string_view HEADER = "Content-Length: ";
    if (!line) fail(code::DISCONNECTED, "Firecracker closed its API socket");
    if (line->empty()) return replies->take(std::min(length, LineReader::MAX_LINE_BYTES));
    return readBody(line->starts_with(HEADER) ? std::stoul(line->substr(HEADER.size())) : length);
  });
}

void Firecracker::start(kj::FunctionParam<void()> whenMapped) {
  api = await(connect(API_SOCKET), "Firecracker to start");
  replies.emplace(*api);
  if (spec.start == VmmSpec::BOOT) {
    boot();
  } else {
    load(whenMapped);
  }
}

void Firecracker::boot() {
  auto put = [this](const std::string& path, const Json& body) { call("PUT", path, body.dump()); };
  put("/machine-config", {{"vcpu_count", spec.recipe.getCpus()},
                          {"mem_size_mib", spec.recipe.getMemoryBytes() / MIB},
                          {"track_dirty_pages", true}});
  put("/boot-source", {{"kernel_image_path", pathOfFd(KERNEL_SLOT)},
                       {"initrd_path", pathOfFd(INITRAMFS_SLOT)},
                       {"boot_args", kernelArguments() + " reboot=k"}});
  for (int drive = 0; drive < guest::DRIVE_COUNT; ++drive) {
    const char* name = guest::DRIVE_NAMES.at(drive);
    put(text("/drives/", name), {{"drive_id", name},
                                 {"path_on_host", pathOfFd(FIRST_DRIVE_SLOT + drive)},
                                 {"is_root_device", false},
                                 {"is_read_only", !guest::isWritable(drive)}});
  }
  put("/vsock", {{"guest_cid", 3}, {"uds_path", VSOCK_SOCKET}});
  put("/actions", {{"action_type", "InstanceStart"}});
}

void Firecracker::load(kj::FunctionParam<void()>& whenMapped) {
  // The Uffd back end shares no pages. The File back end does, and gets its uffd from the jail.
  bool native = spec.start == VmmSpec::RESTORE_NATIVE;
  Json body = {{"snapshot_path", pathOfFd(STATE_SLOT)},
               {"mem_backend",
                {{"backend_type", native ? "Uffd" : "File"},
                 {"backend_path", native ? NATIVE_FAULT_SOCKET : pathOfFd(MEMORY_SLOT)}}},
               {"resume_vm", true}};
  auto loaded = request("PUT", "/snapshot/load", body.dump()).fork();
  if (spec.start == VmmSpec::RESTORE_PAGED) {
    // One request both maps the memory and touches it. In between it asks KVM for a VM, and there
    // the hold filter suspends it.
    using Observer = kj::UnixEventPort::FdObserver;
    int listener = process().handles().holdListener;
    Observer observer(io.unixEventPort, listener, Observer::OBSERVE_READ);
    await(observer.whenBecomesReadable().exclusiveJoin(loaded.addBranch()),
          "Firecracker to map memory");
    // A hang-up wakes the observer too, and receiving would then block for good.
    pollfd state{listener, POLLIN, 0};
    if (poll(&state, 1, 0) != 1 || (state.revents & POLLIN) == 0)
      await(process().whenEnded(), "Firecracker");
    seccomp_notif held{};
    KJ_SYSCALL(ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &held));
    whenMapped();
    seccomp_notif_resp proceed{held.id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    KJ_SYSCALL(ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &proceed));
  }
  await(loaded.addBranch(), "Firecracker to load the snapshot");
}

kj::Promise<kj::Own<kj::AsyncIoStream>> Firecracker::dialAgent() {
  using Stream = kj::Own<kj::AsyncIoStream>;
  return connect(VSOCK_SOCKET).then([this](Stream stream) {
    auto greeting = kj::str("CONNECT ", link::VSOCK_PORT, '\n');
    // The agent says nothing until it is greeted, so this reader takes only Firecracker's line.
    auto lines = kj::heap<LineReader>(*stream);
    auto written = stream->write(greeting.begin(), greeting.size());
    auto answered = written.then([&lines = *lines] { return lines.next(); });
    return answered.attach(kj::mv(greeting), kj::mv(lines))
        .then([this, stream = kj::mv(stream)](
                  const std::optional<std::string>& line) mutable -> kj::Promise<Stream> {
          if (line && line->starts_with("OK ")) return kj::mv(stream);
          // Refused: the guest is still booting.
          return afterDelay(io, 10 * kj::MILLISECONDS).then([this] { return dialAgent(); });
        });
  });
}

kj::Own<kj::AsyncIoStream> Firecracker::connectGuest() {
  return await(dialAgent(), "the guest's agent");
}

void Firecracker::save() {
  call("PATCH", "/vm", R"({"state":"Paused"})");
  // The first Diff of a booted guest is complete, and unlike a Full it skips untouched pages.
  Json body = {{"snapshot_type", "Diff"},
               {"snapshot_path", pathOfFd(STATE_SLOT)},
               {"mem_file_path", pathOfFd(MEMORY_SLOT)}};
  call("PUT", "/snapshot/create", body.dump());
}

kj::Promise<void> Firecracker::park() {
  // In 1.16 a pause through the API, with no snapshot after it, stops vsock for good.
  process().handles().process.signal(SIGSTOP);
  return kj::READY_NOW;
}

void Firecracker::unpark() { process().handles().process.signal(SIGCONT); }

}  // namespace fcvm

// The daemon. `fcvm-pool serve` becomes this program, and other commands start it with --announce.

#include <kj/async-unix.h>
#include <kj/debug.h>
#include <sys/resource.h>
#include <unistd.h>

#include <boost/interprocess/sync/file_lock.hpp>
#include <csignal>
#include <cstdio>
#include <ctime>

#include "api/client.h"
#include "api/doctor.h"
#include "api/server.h"

namespace fcvm {
namespace {

// Gives KJ's log lines a time, and leaves out its source positions.
class Log : public kj::ExceptionCallback {
 public:
  void logMessage(kj::LogSeverity severity, const char* /*file*/, int /*line*/, int /*depth*/,
                  kj::String&& message) override {
    std::time_t now = std::time(nullptr);
    std::tm utc{};
    std::array<char, 32> stamp{};
    std::strftime(stamp.data(), stamp.size(), "%FT%TZ", gmtime_r(&now, &utc));
    std::fprintf(stderr, "%s %s: %s\n", stamp.data(), kj::str(severity).cStr(),
                 printable(message.cStr()).c_str());
  }
};

kj::Promise<void> reloadOnHangUp(Pool& pool) {
  return pool.site.io.unixEventPort.onSignal(SIGHUP).then([&pool](const siginfo_t&) {
    try {
      pool.site.config = loadConfig(pool.site.home.config);
      pool.scheduler.setCapacity(pool.site.config.capacity());
    } catch (const kj::Exception& cause) {
      KJ_LOG(ERROR, "keeping the previous settings", describe(cause).line());
    }
    return reloadOnHangUp(pool);
  });
}

void raiseFileLimit() {
  rlimit files{};
  KJ_SYSCALL(getrlimit(RLIMIT_NOFILE, &files));
  files.rlim_cur = files.rlim_max;
  KJ_SYSCALL(setrlimit(RLIMIT_NOFILE, &files));
}

// `announcement` is closed once callers can connect.
void serve(Fd& announcement) {
  Log log;
  Home home = Home::fromEnvironment();
  makePrivateDirectory(home.state);
  openFile(home.lock(), O_WRONLY | O_CREAT);
  boost::interprocess::file_lock lock(home.lock().c_str());
  if (!lock.try_lock()) fail(code::DAEMON_RUNNING, "a daemon already serves ", home.state);
  KJ_SYSCALL(chdir("/"));
  raiseFileLimit();

  for (int number : {SIGINT, SIGTERM, SIGHUP}) kj::UnixEventPort::captureSignal(number);
  kj::AsyncIoContext io = kj::setupAsyncIo();
  Pool pool(io, home);
  Server server(pool);
  announcement = nullptr;
  std::fprintf(stderr, "fcvm-pool: serving at %s\n", home.socket().c_str());

  server.whenAskedToStop()
      .exclusiveJoin(io.unixEventPort.onSignal(SIGINT).ignoreResult())
      .exclusiveJoin(io.unixEventPort.onSignal(SIGTERM).ignoreResult())
      .exclusiveJoin(reloadOnHangUp(pool))
      .wait(io.waitScope);
  server.stop().wait(io.waitScope);
}

int runDaemon(int argc, char** argv) {
  std::vector<std::string_view> words(argv + 1, argv + argc);
  if (!words.empty() && words[0] == "doctor") return runDoctor(words.back() == "--fix");

  Fd announcement(!words.empty() && words[0] == "--announce" ? ANNOUNCEMENT_FD : -1);
  try {
    serve(announcement);
    return 0;
  } catch (...) {
    if (announcement.get() < 0) throw;
    Failure failure = describeCaught();
    writeAll(announcement, asBytes(failure.toException().getDescription().cStr()));
    return OUR_FAILURE_STATUS;
  }
}

}  // namespace
}  // namespace fcvm

int main(int argc, char** argv) { return fcvm::reportingErrors(fcvm::runDaemon, argc, argv); }

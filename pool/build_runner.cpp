#include "pool/build_runner.h"

#include <capnp/serialize.h>
#include <unistd.h>

#include "common/child.h"
#include "common/error.h"
#include "common/line_reader.h"
#include "snapshotter/build.capnp.h"

namespace fcvm {
namespace {

class Build {
 public:
  Build(Site& site, stored::Recipe::Reader recipe, const std::string& reuseImageOf,
        ProgressHandler progress)
      : site(site), progress(kj::mv(progress)) {
    capnp::MallocMessageBuilder message;
    auto job = message.initRoot<BuildJob>();
    job.setHost(site.host());
    job.setRecipe(recipe);
    job.setStore(site.home.store().native());
    job.setScratch(site.home.scratch().native());
    job.setSnapshot(id);
    job.setPatienceSeconds(site.config.startTimeoutSeconds);
    if (!reuseImageOf.empty()) job.setReuseImageOf(reuseImageOf);
    Fd input = makeSealedMemfd("fcvm-build-job", capnp::messageToFlatArray(message).asBytes());

    Pipe pipe = makePipe();
    process.emplace(spawn({installedFile("fcvm-pool-builder")},
                          {.fds = {input, pipe.writeEnd, STDERR_FILENO}}));
    output = site.io.lowLevelProvider->wrapInputFd(kj::mv(pipe.readEnd));
    lines.emplace(*output);
  }
  Build(const Build&) = delete;
  ~Build() noexcept(false) {
    process.reset();
    if (!succeeded) site.store.remove(id);
  }

  kj::Promise<std::string> run() {
    return lines->next().then([this](std::optional<std::string> line) -> kj::Promise<std::string> {
      if (!line) return finish();
      if (line->starts_with('['))
        return kj::Exception(kj::Exception::Type::FAILED, "", 0, kj::str(*line));
      progress(*line);
      return run();
    });
  }

 private:
  kj::Promise<std::string> finish() {
    return process->whenExited(site.io.unixEventPort).then([this](ChildExit exit) {
      if (!exit.succeeded()) fail(code::BUILD_FAILED, "the builder ", exit.describe());
      succeeded = true;
      return id;
    });
  }

  Site& site;
  ProgressHandler progress;
  std::string id = randomHex(16);
  bool succeeded = false;
  std::optional<Child> process;
  kj::Own<kj::AsyncInputStream> output;
  std::optional<LineReader> lines;
};

}  // namespace

kj::Promise<std::string> buildSnapshot(Site& site, stored::Recipe::Reader recipe,
                                       const std::string& reuseImageOf, ProgressHandler progress) {
  auto build = kj::heap<Build>(site, recipe, reuseImageOf, kj::mv(progress));
  auto finished = build->run();
  return finished.attach(kj::mv(build));
}

}  // namespace fcvm

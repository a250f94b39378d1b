// The commands that change something.

#include <unistd.h>

#include "api/cli/attach.h"
#include "api/cli/environment.h"
#include "api/cli/options.h"

namespace fcvm::cli {
namespace {

constexpr uint64_t DETACHED_TTL_MS = 3'600'000;

void printLine(kj::StringPtr line) { writeAll(STDOUT_FILENO, kj::str(line, '\n').asBytes()); }

rpc::Progress::Client progressOnStderr() {
  return progressTo([](kj::StringPtr line) { complain(line); });
}

void setLabels(capnp::List<rpc::Label>::Builder list, const Words& labels) {
  for (unsigned index = 0; index < labels.size(); ++index) {
    size_t equals = labels[index].find('=');
    list[index].setKey(labels[index].substr(0, equals));
    if (equals != std::string::npos) list[index].setValue(labels[index].substr(equals + 1));
  }
}

auto forkRequest(Session& session, const Options& options) {
  auto request = session.pool.forkRequest();
  request.setTemplateName(options.subject);
  auto wanted = request.getOptions();
  wanted.setName(options.name);
  setLabels(wanted.initLabels(options.labels.size()), options.labels);
  if (options.waitMs) wanted.setWaitMs(*options.waitMs);
  wanted.setProgress(progressOnStderr());
  return request;
}

kj::Own<rpc::Command::Reader> commandOf(const Options& options) {
  capnp::MallocMessageBuilder message;
  auto command = message.initRoot<rpc::Command>();
  Words environment = collectEnvironment(options.envFiles, options.env);
  setStrings(command.initArgv(options.argv.size()), options.argv);
  setStrings(command.initEnv(environment.size()), environment);
  command.setUser(options.user);
  command.setWorkdir(options.workdir);
  command.setTimeoutMs(options.timeoutMs);
  return capnp::clone(command.asReader());
}

kj::Promise<void> renew(rpc::Fork::Client fork, const Options& options) {
  auto request = fork.renewRequest();
  request.setTtlMs(options.ttlMs.value_or(DETACHED_TTL_MS));
  return request.send().ignoreResult();
}

}  // namespace

int runCommand(const Options& options) {
  auto command = commandOf(options);
  Session session;
  session.requireForcedVmm();
  auto request = forkRequest(session, options);
  request.getOptions().setTtlMs(options.ttlMs.value_or(0));
  auto forked = request.send();
  rpc::Fork::Client fork = forked.getFork();
  attach(session, fork, forked.ignoreResult(), *command, options.interactive);
}

int execCommand(const Options& options) {
  auto command = commandOf(options);
  Session session;
  attach(session, session.client.find(options.subject), kj::READY_NOW, *command,
         options.interactive);
}

int forkCommand(const Options& options) {
  if (options.count > 1 && !options.name.empty()) {
    fail(code::BAD_REQUEST, "--name names one fork; to group several, use --label");
  }
  Session session;
  session.requireForcedVmm();
  // They stay attached until all are there, so a failure or an interrupt leaves none.
  std::vector<capnp::RemotePromise<rpc::Pool::ForkResults>> requests;
  requests.reserve(options.count);
  while (requests.size() < options.count) requests.push_back(forkRequest(session, options).send());
  std::vector<capnp::Response<rpc::Pool::ForkResults>> forks;
  forks.reserve(options.count);
  for (auto& request : requests) forks.push_back(session.wait(request));

  for (auto& forked : forks) printLine(forked.getId());
  auto renewals = KJ_MAP(forked, forks) { return renew(forked.getFork(), options); };
  session.wait(kj::joinPromises(kj::mv(renewals)));
  return 0;
}

int releaseCommand(const Options& options) {
  Session session;
  if (options.forks.empty()) {
    auto request = session.pool.releaseAllRequest();
    setLabels(request.initLabels(options.labels.size()), options.labels);
    auto reply = session.wait(request.send());
    for (auto id : reply.getIds()) printLine(id);
    return 0;
  }

  int status = 0;
  auto releases = KJ_MAP(fork, options.forks) {
    return session.client.find(fork).releaseRequest().send();
  };
  for (size_t index = 0; index < releases.size(); ++index) {
    KJ_IF_MAYBE (cause, kj::runCatchingExceptions([&] { session.wait(releases[index]); })) {
      complain(describe(*cause).line());
      status = OUR_FAILURE_STATUS;
    } else {
      printLine(options.forks[index]);
    }
  }
  return status;
}

int renewCommand(const Options& options) {
  Session session;
  session.wait(renew(session.client.find(options.subject), options));
  return 0;
}

int buildCommand(const Options& options) {
  constexpr std::string_view ROOTFS = "rootfs:";
  std::string image = options.image;
  // The daemon has another working directory.
  if (image.starts_with(ROOTFS) && image != ROOTFS) {
    image = text("rootfs:", std::filesystem::absolute(image.substr(ROOTFS.size())));
  }
  Session session;
  auto request = session.pool.buildRequest();
  request.setName(options.subject);
  request.setProgress(progressOnStderr());
  auto recipe = request.getRecipe();
  recipe.setImage(image);
  recipe.setWarmup(options.warmup);
  recipe.setCpus(options.cpus);
  recipe.setMemoryBytes(options.memoryBytes);
  recipe.setDiskBytes(options.diskBytes);
  session.wait(request.send());
  complain(text("built template \"", options.subject, '"'));
  return 0;
}

int warmCommand(const Options& options) {
  Session session;
  auto request = session.pool.warmRequest();
  request.setTemplateName(options.subject);
  request.setMinSpares(options.spares);
  request.setMaxSpares(options.maxSpares);
  request.setProgress(progressOnStderr());
  session.wait(request.send());
  return 0;
}

int stopCommand(const Options& /*options*/) {
  kj::AsyncIoContext io = kj::setupAsyncIo();
  stopDaemon(io, Home::fromEnvironment());
  return 0;
}

}  // namespace fcvm::cli

// `fcvm-pool bench`: the whole product against the usual ways of restoring a VM.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <thread>

#include "bench/cases.h"
#include "common/units.h"
#include "snapshotter/recipe.h"
#include "snapshotter/vmm/x86.h"

namespace fcvm::bench {
namespace {

struct Settings {
  bool json = false;
  unsigned runs = 50;
  unsigned cpus = 1;
  std::string memory = "512MiB";
  std::string image{BASE_IMAGE};
  std::string warmup;
  Words cases = {"hit", "cold", "sustained", "memory"};
  Words command = {"true"};
};

void describeSetting(Report& report, const Settings& settings, Host::Reader host) {
  auto platform = host.getPlatform();
  bool emulated = platform.getVmm() == VmmKind::QEMU_TCG;
  report.describe("vmm", text(nameOf(platform.getVmm()), ' ', platform.getVmmVersion()));
  report.describe("accelerator", emulated             ? "none (emulated)"
                                 : arch::isEmulated() ? "KVM, in an emulated host"
                                                      : "KVM");
  report.describe("host", text(platform.getCpu(), ", ", std::thread::hardware_concurrency(),
                               " CPUs, Linux ", platform.getHostKernel()));
  report.describe("pool", text(host.getJailed() ? "jailed" : "not jailed", ", ",
                               host.getPagerObstacle().size() == 0 ? "paged" : "not paged"));
  report.describe("guest", text(settings.image, ", ", settings.cpus, " CPU, ", settings.memory));
  report.describe("command", text(kj::strArray(settings.command, " ")));
}

void measure(const Settings& settings) {
  Home home = Home::fromEnvironment();
  HostOptions options = loadConfig(home.config).host;
  auto host = probeHost(options);
  options.vmm = host->getPlatform().getVmm();
  Report report;
  describeSetting(report, settings, *host);

  // Under the user's home, because its disk is part of what is measured.
  makePrivateDirectory(home.state);
  kj::AsyncIoContext io = kj::setupAsyncIo();
  Workbench pool(io, home.state / "bench", options);
  Workbench unjailed(io, home.state / "bench-unjailed", {options.vmm, false, options.pager});
  auto announce = [](const std::string& step) {
    std::fprintf(stderr, "fcvm-pool: %s\n", step.c_str());
  };
  announce("building the template");
  pool.build(settings.image, settings.cpus, parseSize(settings.memory), settings.warmup);
  unjailed.copyStoreOf(pool);
  Baselines baselines(io, pool, options);

  Cases cases{io, pool, unjailed, baselines, settings.command, settings.runs, report};
  announce("measuring: miss");
  cases.misses();
  for (auto [name, method] : {std::pair{"hit", &Cases::hits},
                              {"sustained", &Cases::sustained},
                              {"memory", &Cases::memory},
                              {"cold", &Cases::cold}}) {
    if (std::ranges::count(settings.cases, name) == 0) continue;
    announce(text("measuring: ", name));
    (cases.*method)();
  }
  writeAll(STDOUT_FILENO, asBytes(settings.json ? report.json() : report.table()));
}

int runBench(int argc, char** argv) {
  Settings settings;
  CLI::App app("Time forks against the usual ways of restoring a VM", "fcvm-pool bench");
  app.option_defaults()->always_capture_default();
  app.add_flag("--json", settings.json, "Print JSON");
  app.add_option("--runs", settings.runs, "Samples of a miss; other cases scale with it")
      ->check(CLI::Range(1, 100'000));
  app.add_option("--cases", settings.cases, "What to measure besides a miss")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember({"miss", "hit", "cold", "sustained", "memory"}));
  app.add_option("--image", settings.image, "The guest's image, with an absolute path");
  app.add_option("--warmup", settings.warmup, "A shell command to run before the snapshot");
  app.add_option("--cpus", settings.cpus, "The guest's CPUs");
  app.add_option("--memory", settings.memory, "The guest's memory");
  app.footer("Another command than `true` may follow `--`.");

  char** dashes =
      std::find_if(argv, argv + argc, [](std::string_view word) { return word == "--"; });
  if (dashes + 1 < argv + argc) settings.command.assign(dashes + 1, argv + argc);
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& problem) {
    return app.exit(problem) == 0 ? 0 : 2;
  }
  measure(settings);
  return 0;
}

}  // namespace
}  // namespace fcvm::bench

int main(int argc, char** argv) { return fcvm::reportingErrors(fcvm::bench::runBench, argc, argv); }

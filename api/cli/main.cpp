// The command line's grammar.

#include <unistd.h>

#include <CLI/CLI.hpp>

#include "api/cli/options.h"
#include "common/child.h"
#include "common/error.h"
#include "common/home.h"
#include "common/units.h"

namespace fcvm::cli {
namespace {

constexpr int USAGE_STATUS = 2;

// Hands the rest of the command line to a sibling program, which keeps this one small and quick.
[[noreturn]] void become(const char* program, const Words& arguments) {
  Words argv = {installedFile(program)};
  argv.insert(argv.end(), arguments.begin(), arguments.end());
  execv(argv[0].c_str(), pointersTo(argv).data());
  failIo("run", argv[0]);
}

uint64_t milliseconds(const std::string& written) { return parseDuration(written).count(); }

uint64_t timeLimit(const std::string& written) {
  if (CLI::detail::to_lower(written) == "none") return 0;
  if (uint64_t limit = milliseconds(written); limit != 0) return limit;
  fail(code::BAD_REQUEST, "a limit of no time would end it at once; for no limit, write `none`");
}

uint64_t nonZeroSize(const std::string& written) {
  return std::max<uint64_t>(parseSize(written), 1);
}

template <typename Target>
CLI::Option* addQuantity(CLI::App& command, const char* flag, Target& target,
                         uint64_t (*parse)(const std::string&), const char* help) {
  auto store = [&target, parse, flag](const std::string& written) {
    try {
      target = parse(written);
    } catch (const kj::Exception& cause) {
      throw CLI::ValidationError(flag, describe(cause).message);
    }
  };
  return command.add_option_function<std::string>(flag, store, help)
      ->type_name(parse == nonZeroSize ? "SIZE" : "TIME");
}

CLI::Option* addRepeated(CLI::App& command, const char* flag, Words& target, const char* value,
                         const char* help) {
  return command.add_option(flag, target, help)->type_name(value)->allow_extra_args(false);
}

class Grammar {
 public:
  Grammar();
  int run(int argc, char** argv);

 private:
  using Action = int (*)(const Options&);
  using Definition = std::function<void(CLI::App&)>;

  void add(const char* name, const char* summary, Action action, const Definition& define);
  void addSubject(CLI::App& command, const char* name) {
    command.add_option(name, options.subject)->required()->type_name("");
  }
  void addForkOptions(CLI::App& command);
  void addExecOptions(CLI::App& command);
  void addJson(CLI::App& command) { command.add_flag("--json", options.json, "Print JSON"); }
  void addForkCommands();
  void addTemplateCommands();
  void addDaemonCommands();

  CLI::App app{"Fresh Linux VMs in milliseconds, forked from warm snapshots.", "fcvm-pool"};
  Options options;
  Action chosen = nullptr;
};

void Grammar::add(const char* name, const char* summary, Action action, const Definition& define) {
  CLI::App* command = app.add_subcommand(name, summary);
  // Only the chosen command's options are built, because `run` is timed in milliseconds.
  command->preparse_callback([=, this](size_t) {
    chosen = action;
    define(*command);
  });
}

void Grammar::addForkOptions(CLI::App& command) {
  addSubject(command, "TEMPLATE");
  command.add_option("--name", options.name, "A name to use in place of its id")->type_name("NAME");
  addRepeated(command, "-l,--label", options.labels, "K=V", "Label it");
  addQuantity(command, "--ttl", options.ttlMs, timeLimit, "Release it after this long, or `none`");
  addQuantity(command, "--wait", options.waitMs, milliseconds,
              "Queue this long on a full host (1m)");
}

void Grammar::addExecOptions(CLI::App& command) {
  command.add_flag("-i,--interactive", options.interactive, "Pass stdin to the command");
  command.add_option("-u,--user", options.user, "Run it as this user")->type_name("USER[:GROUP]");
  command.add_option("-w,--workdir", options.workdir, "Run it in this folder")->type_name("DIR");
  addRepeated(command, "-e,--env", options.env, "K[=V]", "Set a variable, or pass on ours");
  addRepeated(command, "--env-file", options.envFiles, "FILE", "Set variables, one for each line");
  addQuantity(command, "--timeout", options.timeoutMs, timeLimit, "Kill it after this long");
  command.footer("The command and its arguments follow `--`.");
}

void Grammar::addForkCommands() {
  add("run", "Fork a template, run a command in it, and release it", runCommand,
      [this](auto& command) {
        addForkOptions(command);
        addExecOptions(command);
      });
  add("fork", "Fork a template and print the id; it lasts an hour unless told otherwise",
      forkCommand, [this](CLI::App& command) {
        addForkOptions(command);
        command.add_option("-n,--count", options.count, "Make this many, or none")
            ->check(CLI::Range(1, 10'000));
      });
  add("exec", "Run a command in a fork", execCommand, [this](auto& command) {
    addSubject(command, "FORK");
    addExecOptions(command);
  });
  add("release", "Destroy forks", releaseCommand, [this](CLI::App& command) {
    command.add_option("FORK", options.forks)->type_name("");
    addRepeated(command, "-l,--label", options.labels, "K=V", "Those that have these labels");
    command.add_flag("--all", options.all, "All of them");
    command.require_option(1);
  });
  add("renew", "Set how much longer a fork lasts", renewCommand, [this](auto& command) {
    addSubject(command, "FORK");
    addQuantity(command, "--ttl", options.ttlMs, timeLimit, "From now (1h), or `none`");
  });
  add("ls", "List forks", lsCommand, [this](auto& command) { addJson(command); });
  add("inspect", "Describe a fork", inspectCommand, [this](auto& command) {
    addSubject(command, "FORK");
    addJson(command);
  });
}

void Grammar::addTemplateCommands() {
  add("templates", "List templates", templatesCommand, [this](auto& command) { addJson(command); });
  add("build", "Build a template, or build it again", buildCommand, [this](CLI::App& command) {
    addSubject(command, "NAME");
    command.add_option("--image", options.image, "rootfs:DIR, rootfs:TAR or builtin:base")
        ->type_name("REF");
    command.add_option("--warmup", options.warmup, "A shell command to run before the snapshot")
        ->type_name("CMD");
    command.add_option("--cpus", options.cpus, "Its guests' CPUs (1)")->check(CLI::PositiveNumber);
    addQuantity(command, "-m,--memory", options.memoryBytes, nonZeroSize, "Their memory (512MiB)");
    addQuantity(command, "--disk", options.diskBytes, nonZeroSize,
                "How much each may write (8GiB)");
  });
  add("warm", "Load a template, and keep spares of it parked", warmCommand,
      [this](CLI::App& command) {
        addSubject(command, "TEMPLATE");
        command.add_option("--spares", options.spares, "Keep this many (2)");
        command.add_option("--max-spares", options.maxSpares,
                           "Keep up to this many while demand lasts");
      });
}

void Grammar::addDaemonCommands() {
  add("stats", "Show the daemon's counters", statsCommand,
      [this](auto& command) { addJson(command); });
  add(
      "serve", "Run the daemon in the foreground",
      [](const Options&) -> int { become("fcvm-pool-daemon", {}); }, [](auto&) {});
  add("stop", "End the daemon and all of its forks", stopCommand, [](auto&) {});
  add(
      "doctor", "Check this host",
      [](const Options& given) -> int {
        become("fcvm-pool-daemon", {"doctor", given.fix ? "--fix" : ""});
      },
      [this](CLI::App& command) {
        command.add_flag("--fix", options.fix,
                         "Grant access to KVM, userfaultfd and user namespaces, with sudo");
      });
  app.add_subcommand("bench", "Time forks against the usual ways of restoring a VM");
}

Grammar::Grammar() {
  app.require_subcommand(1);
  app.set_version_flag("--version", "fcvm-pool " FCVM_VERSION);
  app.footer("Try: fcvm-pool run base -- uname -a");
  addForkCommands();
  addTemplateCommands();
  addDaemonCommands();
}

int Grammar::run(int argc, char** argv) {
  Words words(argv + 1, argv + argc);
  std::string verb = words.empty() ? "" : words[0];
  if (verb == "bench") become("fcvm-pool-bench", {words.begin() + 1, words.end()});

  // A guest's command never passes through the parser, which would find meaning in its words.
  bool takesCommand = verb == "run" || verb == "exec";
  auto dashes = takesCommand ? std::ranges::find(words, "--") : words.end();
  if (dashes != words.end()) options.argv.assign(dashes + 1, words.end());
  try {
    bool known =
        verb.empty() || verb.starts_with('-') ||
        !app.get_subcommands([&](CLI::App* command) { return command->check_name(verb); }).empty();
    if (!known) throw CLI::ValidationError(text("there is no command \"", printable(verb), '"'));
    app.parse(Words(std::make_reverse_iterator(dashes), words.rend()));
    if (takesCommand && options.argv.empty()) throw CLI::ExtrasError({});
  } catch (const CLI::ExtrasError& problem) {
    if (takesCommand && options.argv.empty()) {
      app.exit(CLI::ValidationError(
          text("give a command after `--`: fcvm-pool ", verb, " ... -- uname -a")));
    } else {
      app.exit(problem);
    }
    return USAGE_STATUS;
  } catch (const CLI::ParseError& problem) {
    return app.exit(problem) == 0 ? 0 : USAGE_STATUS;
  }
  return chosen(options);
}

}  // namespace
}  // namespace fcvm::cli

int main(int argc, char** argv) {
  return fcvm::reportingErrors(
      [](int count, char** words) { return fcvm::cli::Grammar().run(count, words); }, argc, argv);
}

#pragma once
// What the command line said. main.cpp fills it in, and each command reads its part.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fcvm::cli {

using Words = std::vector<std::string>;

struct Options {
  std::string subject;  // The template, fork or name that the command is about.
  Words forks;
  bool json = false;
  bool all = false;
  bool fix = false;

  // For a new fork.
  std::string name;
  Words labels;
  std::optional<uint64_t> ttlMs;
  std::optional<uint64_t> waitMs;
  unsigned count = 1;

  // For a command.
  Words argv;
  Words env;
  Words envFiles;
  std::string user;
  std::string workdir;
  uint64_t timeoutMs = 0;
  bool interactive = false;

  // For a template.
  std::string image;
  std::string warmup;
  unsigned cpus = 0;
  uint64_t memoryBytes = 0;
  uint64_t diskBytes = 0;
  unsigned spares = 2;
  unsigned maxSpares = 0;
};

// Each returns the exit status.
int runCommand(const Options& options);
int execCommand(const Options& options);
int forkCommand(const Options& options);
int releaseCommand(const Options& options);
int renewCommand(const Options& options);
int buildCommand(const Options& options);
int warmCommand(const Options& options);
int stopCommand(const Options& options);
int lsCommand(const Options& options);
int inspectCommand(const Options& options);
int templatesCommand(const Options& options);
int statsCommand(const Options& options);

}  // namespace fcvm::cli

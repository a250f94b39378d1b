#pragma once
// Where one installation keeps its state, and where its programs lie.

#include "common/files.h"

namespace fcvm {

struct Home {
  Path state;
  Path config;

  static Home at(const Path& directory);
  // $FCVM_POOL_HOME, else the XDG directories.
  static Home fromEnvironment();

  Path socket() const { return state / "pool.sock"; }
  Path lock() const { return state / "daemon.lock"; }
  Path log() const { return state / "daemon.log"; }
  Path store() const { return state / "store"; }
  // Files that mean nothing once their process is gone.
  Path scratch() const { return state / "scratch"; }
};

// A helper program or guest file. They all lie beside the running executable.
Path installedFile(const char* name);

// Looks in $PATH, then in the sbin folders that an ordinary user's $PATH lacks.
std::optional<Path> findProgram(const char* name);

}  // namespace fcvm

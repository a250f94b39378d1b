#pragma once
// Templates and their snapshots on disk. docs/store.md has the format and its crash states.

#include <capnp/message.h>

#include <vector>

#include "common/files.h"
#include "snapshotter/snapshot.capnp.h"

namespace fcvm {

// Throws `bad_request` unless `name` is fit to name a template or a fork.
void requireValidName(std::string_view name, const char* ofWhat);

class Store {
 public:
  // Creates it if it is not there.
  explicit Store(Path root);

  // Deletes what a crash left behind. Nothing else may be using the store.
  void sweep() const;

  Path stagingFolder(const std::string& id) const { return root / "staging" / id; }
  Path snapshotFolder(const std::string& id) const { return root / "snapshots" / id; }
  // Adds the manifest to a staging folder, and makes that a snapshot, atomically and durably.
  void commit(const std::string& id, capnp::MessageBuilder& manifest) const;
  // Deletes a snapshot, finished or not.
  void remove(const std::string& id) const;

  std::vector<std::string> templateNames() const;
  // Null if there is none.
  kj::Own<stored::Template::Reader> findTemplate(const std::string& name) const;
  // Atomic and durable.
  void setTemplate(const std::string& name, const std::string& snapshot,
                   stored::Recipe::Reader recipe) const;

 private:
  Path root;
};

}  // namespace fcvm

#include "snapshotter/recipe.h"

#include <capnp/message.h>

#include "common/error.h"
#include "common/units.h"

namespace fcvm {
namespace {

constexpr uint32_t MAX_CPUS = 32;

uint64_t checkedSize(const char* what, uint64_t bytes, uint64_t usual, uint64_t least,
                     uint64_t most) {
  if (bytes == 0) return usual;
  if (bytes < least || bytes > most) {
    fail(code::BAD_REQUEST, what, " must be from ", formatSize(least), " to ", formatSize(most),
         ", not ", formatSize(bytes));
  }
  constexpr uint64_t STEP = 2 * MIB;
  return (bytes + STEP - 1) / STEP * STEP;
}

}  // namespace

kj::Own<stored::Recipe::Reader> makeRecipe(const std::string& image, uint32_t cpus,
                                           uint64_t memoryBytes, uint64_t diskBytes,
                                           const std::string& warmup) {
  if (image != BASE_IMAGE &&
      !(image.starts_with(ROOTFS_PREFIX) && image[ROOTFS_PREFIX.size()] == '/')) {
    fail(code::BAD_REQUEST, "cannot build from \"", printable(image),
         "\"; an image is rootfs:DIR, rootfs:TAR or builtin:base");
  }
  if (cpus > MAX_CPUS)
    fail(code::BAD_REQUEST, "a guest has at most ", MAX_CPUS, " CPUs, not ", cpus);

  capnp::MallocMessageBuilder message;
  auto recipe = message.initRoot<stored::Recipe>();
  recipe.setImage(image);
  recipe.setWarmup(warmup);
  recipe.setCpus(std::max(cpus, 1U));
  recipe.setMemoryBytes(checkedSize("memory", memoryBytes, 512 * MIB, 128 * MIB, 256 * GIB));
  recipe.setDiskBytes(checkedSize("a disk", diskBytes, 8 * GIB, 16 * MIB, 1024 * GIB));
  return capnp::clone(recipe.asReader());
}

}  // namespace fcvm

#include "snapshotter/snapshot.h"

#include <kj/debug.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "snapshotter/record.h"

namespace fcvm {
namespace {

constexpr int STORED_DRIVES = guest::SCRATCH + 1;

int64_t modifiedTime(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

// Zero blocks are left out, so that the result does not depend on where a copy has holes.
uint64_t checksumOfDisk(int fd, const std::stop_token& stop) {
  auto buffer = kj::heapArray<kj::byte>(256 * PAGE_BYTES);
  uint64_t checksum = fileSize(fd);
  uint64_t done = 0;
  forEachExtent(fd, [&](uint64_t offset, uint64_t bytes) {
    uint64_t end = offset + bytes;
    for (done = std::max(done, offset - offset % PAGE_BYTES); done < end;) {
      KJ_REQUIRE(!stop.stop_requested(), "the check was cancelled");
      ssize_t count = 0;
      KJ_SYSCALL(count = pread(fd, buffer.begin(), buffer.size(), done));
      if (count == 0) return;
      for (Bytes rest = buffer.slice(0, count); rest.size() > 0;) {
        Bytes block = rest.slice(0, std::min(rest.size(), PAGE_BYTES));
        if (!isZero(block))
          checksum = XXH3_64bits_withSeed(block.begin(), block.size(), checksum ^ done);
        done += block.size();
        rest = rest.slice(block.size(), rest.size());
      }
    }
  });
  return checksum;
}

}  // namespace

Snapshot::Snapshot(Path folder)
    : location(kj::mv(folder)),
      record(readRecord(location / MANIFEST_FILE)),
      contents(record->getRoot<stored::Manifest>()) {}

Fd Snapshot::openPart(const char* name) const {
  if (!std::filesystem::exists(location / name)) {
    fail(code::SNAPSHOT_DAMAGED, location / name, " is missing");
  }
  return openFile(location / name);
}

ChunkFile Snapshot::chunkFile(const char* name, stored::Layer::Reader index) const {
  return {openPart(name), index, location / name};
}

std::optional<ChunkFile> Snapshot::delta() const {
  if (!contents.hasDelta()) return std::nullopt;
  return chunkFile(DELTA_FILE, contents.getDelta());
}

Fd Snapshot::deviceState() const {
  return makeSealedMemfd("fcvm-state", contents.getDeviceState());
}

bool Snapshot::disksLookUntouched() const {
  for (auto disk : contents.getDisks()) {
    struct stat status {};
    if (stat((location / disk.getName().cStr()).c_str(), &status) < 0 ||
        std::cmp_not_equal(status.st_size, disk.getBytes()) ||
        modifiedTime(status) != disk.getModified()) {
      return false;
    }
  }
  return true;
}

void Snapshot::verifyDisk(guest::Drive drive, const std::stop_token& stop) const {
  auto disk = contents.getDisks()[drive];
  const char* name = disk.getName().cStr();
  if (checksumOfDisk(openPart(name), stop) != disk.getChecksum()) {
    fail(code::SNAPSHOT_DAMAGED, location / name, " fails its checksum");
  }
}

void Snapshot::verifyDisks(const std::stop_token& stop) const {
  for (int drive = 0; drive < STORED_DRIVES; ++drive)
    verifyDisk(static_cast<guest::Drive>(drive), stop);
}

void recordDisks(const Path& folder, stored::Manifest::Builder manifest) {
  auto disks = manifest.initDisks(STORED_DRIVES);
  for (int drive = 0; drive < STORED_DRIVES; ++drive) {
    Fd file = openFile(folder / guest::DRIVE_NAMES.at(drive));
    struct stat status {};
    KJ_SYSCALL(fchmod(file, 0444));
    KJ_SYSCALL(fstat(file, &status));
    disks[drive].setName(guest::DRIVE_NAMES.at(drive));
    disks[drive].setBytes(status.st_size);
    disks[drive].setModified(modifiedTime(status));
    disks[drive].setChecksum(checksumOfDisk(file, {}));
  }
}

}  // namespace fcvm

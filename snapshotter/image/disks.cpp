#include "snapshotter/image/disks.h"

#include <sstream>

#include "common/child.h"
#include "common/error.h"
#include "common/home.h"
#include "common/units.h"
#include "snapshotter/image/tar_stream.h"
#include "snapshotter/recipe.h"

namespace fcvm {
namespace {

Path requireProgram(const char* name, const char* package) {
  std::optional<Path> program = findProgram(name);
  if (!program) {
    fail(code::BUILD_FAILED, name, " is missing; install it with `sudo apt-get install ", package,
         '`');
  }
  return *program;
}

void writeBase(TarStream& tar) {
  for (const char* folder : {"bin", "etc", "home", "mnt", "opt", "run", "sbin", "usr", "usr/bin",
                             "usr/sbin", "var", "var/log"}) {
    tar.addFolder(folder, 0755);
  }
  tar.addFolder("root", 0700);
  tar.addFolder("tmp", 01777);
  tar.addFolder("var/tmp", 01777);
  tar.addFile("etc/passwd", 0644,
              "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n");
  tar.addFile("etc/group", 0644, "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n");

  Path busybox = installedFile("busybox");
  tar.addFile("bin/busybox", 0755, readAll(openFile(busybox)));
  std::istringstream applets(runProgram({busybox, "--list-full"}).output);
  for (std::string path; applets >> path;) {
    if (path != "bin/busybox") tar.addSymlink(path, "/bin/busybox");
  }
}

void writeImage(const std::string& source, int output) {
  TarStream tar(output);
  if (source == BASE_IMAGE) {
    writeBase(tar);
  } else if (Path path = source.substr(ROOTFS_PREFIX.size()); std::filesystem::is_directory(path)) {
    tar.addTree(path);
  } else {
    tar.addArchive(path);
  }
  tar.finish();
}

}  // namespace

void makeImageDisk(const std::string& source, const Path& disk) {
  Pipe input = makePipe();
  Fd log = makeMemfd("tar2sqfs");
  // LZ4, because guests pay for decompression on every first read.
  Child packer = spawn({requireProgram("tar2sqfs", "squashfs-tools-ng"), "--quiet", "--force",
                        "--compressor", "lz4", disk},
                       {.fds = {input.readEnd, log, log}});
  input.readEnd = nullptr;

  auto problem = kj::runCatchingExceptions([&] { writeImage(source, input.writeEnd); });
  input.writeEnd = nullptr;
  ChildExit exit = packer.wait();
  // Each side's failure breaks the other, so the one to report is not a broken pipe.
  KJ_IF_MAYBE (cause, problem) {
    if (!describe(*cause).is(code::DISCONNECTED)) kj::throwFatalException(kj::mv(*cause));
  }
  if (!exit.succeeded() || problem != nullptr) {
    std::string said = readAll(openFile(pathOfFd(log)));
    fail(code::BUILD_FAILED, "cannot pack ", source, ": ",
         printable(said.substr(said.size() - std::min<size_t>(said.size(), 400))));
  }
}

void makeWorkDisk(uint64_t bytes, const Path& disk) {
  resizeFile(openFile(disk, O_WRONLY | O_CREAT | O_EXCL), bytes);
  // A fork's disk never survives a crash, so a journal would only double its writes.
  ProgramResult result = runProgram(
      {requireProgram("mke2fs", "e2fsprogs"), "-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256",
       "-i", "16384", "-m", "0", "-O", "^has_journal,^resize_inode,sparse_super2", "-E",
       "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0", disk});
  if (!result.exit.succeeded()) {
    fail(code::BUILD_FAILED, "mke2fs ", result.exit.describe(), ": ", printable(result.output));
  }
}

void makeScratchDisk(uint64_t workBytes, const Path& disk) {
  // Two writers that race for one chunk can each be given a place.
  resizeFile(openFile(disk, O_WRONLY | O_CREAT | O_EXCL), workBytes + 16 * MIB);
}

}  // namespace fcvm

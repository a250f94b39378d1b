#include "snapshotter/image/tar_stream.h"

#include <kj/debug.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "common/error.h"

namespace fcvm {
namespace {

constexpr size_t BLOCK_BYTES = 64 << 10;

// Warnings are about character sets, and names are passed on as the bytes that they are.
la_ssize_t checkRead(archive* reader, la_ssize_t result, const Path& source) {
  if (result >= ARCHIVE_WARN) return result;
  const char* reason = archive_error_string(reader);
  int cause = archive_errno(reader);
  bool isSystemError = cause > 0 && cause != EILSEQ && cause != EINVAL;
  fail(code::BUILD_FAILED, "cannot read ", source, ": ", printable(reason != nullptr ? reason : ""),
       isSystemError ? text(" (", std::strerror(cause), ')') : "");
}

}  // namespace

TarStream::TarStream(int output) : writer(archive_write_new(), archive_write_free) {
  check(archive_write_set_format_pax(writer.get()));
  check(archive_write_set_options(writer.get(), "hdrcharset=BINARY,xattrheader=SCHILY"));
  check(archive_write_set_bytes_per_block(writer.get(), BLOCK_BYTES));
  check(archive_write_set_bytes_in_last_block(writer.get(), 512));
  check(archive_write_open_fd(writer.get(), output));
}

void TarStream::check(la_ssize_t result) {
  if (result >= ARCHIVE_WARN) return;
  fail(archive_errno(writer.get()) == EPIPE ? code::DISCONNECTED : code::BUILD_FAILED,
       "cannot pack the image: ", archive_error_string(writer.get()));
}

TarStream::Entry TarStream::makeEntry(const std::string& path, mode_t typeAndMode) {
  Entry entry(archive_entry_new(), archive_entry_free);
  archive_entry_set_pathname(entry.get(), path.c_str());
  archive_entry_set_mode(entry.get(), typeAndMode);
  return entry;
}

void TarStream::addFolder(const std::string& path, mode_t mode) {
  check(archive_write_header(writer.get(), makeEntry(path, AE_IFDIR | mode).get()));
}

void TarStream::addFile(const std::string& path, mode_t mode, std::string_view content) {
  Entry entry = makeEntry(path, AE_IFREG | mode);
  archive_entry_set_size(entry.get(), std::ssize(content));
  check(archive_write_header(writer.get(), entry.get()));
  check(archive_write_data(writer.get(), content.data(), content.size()));
}

void TarStream::addSymlink(const std::string& path, const char* target) {
  Entry entry = makeEntry(path, AE_IFLNK | 0777);
  archive_entry_set_symlink(entry.get(), target);
  check(archive_write_header(writer.get(), entry.get()));
}

void TarStream::copyEntry(archive* reader, archive_entry* entry, const Path& source) {
  if (archive_entry_filetype(entry) == AE_IFSOCK) return;
  archive_entry_sparse_clear(entry);
  check(archive_write_header(writer.get(), entry));
  if (archive_entry_size(entry) == 0) return;
  std::array<char, BLOCK_BYTES> block;
  for (la_ssize_t count = 0;
       (count = archive_read_data(reader, block.data(), block.size())) != 0;) {
    checkRead(reader, count < 0 ? ARCHIVE_FATAL : count, source);
    check(archive_write_data(writer.get(), block.data(), count));
  }
}

void TarStream::addTree(const Path& folder) {
  Archive reader(archive_read_disk_new(), archive_read_free);
  archive_read_disk_set_behavior(reader.get(),
                                 ARCHIVE_READDISK_NO_TRAVERSE_MOUNTS | ARCHIVE_READDISK_NO_ACL |
                                     ARCHIVE_READDISK_NO_FFLAGS | ARCHIVE_READDISK_NO_SPARSE);
  Path top = std::filesystem::canonical(folder);
  checkRead(reader.get(), archive_read_disk_open(reader.get(), top.c_str()), top);
  archive_entry_linkresolver* hardLinks = archive_entry_linkresolver_new();
  KJ_DEFER(archive_entry_linkresolver_free(hardLinks));
  archive_entry_linkresolver_set_strategy(hardLinks, ARCHIVE_FORMAT_TAR_PAX_INTERCHANGE);

  archive_entry* entry = nullptr;
  while (checkRead(reader.get(), archive_read_next_header(reader.get(), &entry), top) !=
         ARCHIVE_EOF) {
    archive_read_disk_descend(reader.get());
    Path path = archive_entry_pathname(entry);
    if (path == top) continue;
    archive_entry_set_pathname(entry, path.lexically_relative(top).c_str());
    if (archive_entry_uid(entry) == geteuid()) archive_entry_set_uid(entry, 0);
    if (archive_entry_gid(entry) == getegid()) archive_entry_set_gid(entry, 0);
    archive_entry* unusedByTar = nullptr;
    archive_entry_linkify(hardLinks, &entry, &unusedByTar);
    copyEntry(reader.get(), entry, path);
  }
}

void TarStream::addArchive(const Path& file) {
  Fd input = openFile(file);
  Archive reader(archive_read_new(), archive_read_free);
  archive_read_support_filter_all(reader.get());
  archive_read_support_format_tar(reader.get());
  checkRead(reader.get(), archive_read_open_fd(reader.get(), input, BLOCK_BYTES), file);
  archive_entry* entry = nullptr;
  while (checkRead(reader.get(), archive_read_next_header(reader.get(), &entry), file) !=
         ARCHIVE_EOF) {
    copyEntry(reader.get(), entry, file);
  }
}

void TarStream::finish() { check(archive_write_close(writer.get())); }

}  // namespace fcvm

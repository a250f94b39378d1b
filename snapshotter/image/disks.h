#pragma once
// Makes a guest's disks. Nothing is unpacked on the host, so none of this needs root, and no name
// in an archive can reach a host's file.

#include "common/files.h"

namespace fcvm {

// `source` is a Recipe's image.
void makeImageDisk(const std::string& source, const Path& disk);
void makeWorkDisk(uint64_t bytes, const Path& disk);
// Large enough for every block of the work disk to be rewritten.
void makeScratchDisk(uint64_t workBytes, const Path& disk);

}  // namespace fcvm

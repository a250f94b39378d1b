#pragma once

#include <sys/types.h>

namespace fcvm {

// Has all of a process's threads yield the CPU to everyone else, or stop doing so. Threads and
// children inherit this.
void setBackground(pid_t process, bool background);

}  // namespace fcvm

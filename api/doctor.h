#pragma once

namespace fcvm {

// Prints what this host offers, what each lack costs and how to mend it. With `fix`, mends what
// it can first, through sudo. Returns 0 if forks can run.
int runDoctor(bool fix);

}  // namespace fcvm

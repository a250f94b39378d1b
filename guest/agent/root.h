#pragma once

namespace fcvm::guest {

// Leaves the initramfs for the guest's real root, with the mounts that ordinary software expects.
void enterRoot();

}  // namespace fcvm::guest

#pragma once
// The Runner interface of pool.capnp, carried out over a guest's link.

#include "api/pool.capnp.h"
#include "snapshotter/guest_link.h"

namespace fcvm {

using ExecContext = capnp::CallContext<rpc::Runner::ExecParams, rpc::Runner::ExecResults>;
using RunContext = capnp::CallContext<rpc::Runner::RunParams, rpc::Runner::RunResults>;

void serveExec(GuestLink& guest, kj::Timer& timer, ExecContext context);
kj::Promise<void> serveRun(GuestLink& guest, kj::Timer& timer, RunContext context);

}  // namespace fcvm

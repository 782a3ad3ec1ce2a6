#pragma once

#include <c10/util/FunctionRef.h>

namespace lazyshard {

// Runs `connect`, and keeps the TCP connections that it makes out of forked children. Peers learn
// of a rank's death when its connections close, and a DataLoader's workers would hold them open.
void with_unshared_sockets(c10::function_ref<void()> connect);

}  // namespace lazyshard

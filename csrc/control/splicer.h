#pragma once

#include <sys/socket.h>

#include "csrc/process/fork.h"

namespace lazyshard {

// Sends memory without copying it: the socket gets the pages themselves, through a pipe. Whoever
// reads the other end sees what they hold by then.
//
// It serves one thread, for which it blocks SIGPIPE, since splice has no MSG_NOSIGNAL.
class Splicer {
 public:
  // As sendmsg, on a socket that does not block. It copies where the kernel or a sandbox refuses.
  int64_t send(int socket, const msghdr& message);

 private:
  bool open();

  Descriptor read_end_;
  Descriptor write_end_;
  Descriptor null_;
  bool is_refused_ = false;
};

}  // namespace lazyshard

#pragma once

#include <sys/socket.h>

#include <optional>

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
  struct Pipe {
    Descriptor read_end;
    Descriptor write_end;
    Descriptor null;  // What a socket does not take goes there.
  };
  static std::optional<Pipe> open_pipe();

  std::optional<Pipe> pipe_;
  bool has_tried_ = false;
};

}  // namespace lazyshard

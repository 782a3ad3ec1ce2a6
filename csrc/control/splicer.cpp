#include "csrc/control/splicer.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

namespace lazyshard {
namespace {

constexpr int kPipeBytes = 1 << 20;  // The most that Linux gives by default.

}  // namespace

bool Splicer::open() {
  std::array<int, 2> ends{-1, -1};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
    return false;
  }
  read_end_ = Descriptor(ends[0]);
  write_end_ = Descriptor(ends[1]);
  null_ = Descriptor(::open("/dev/null", O_WRONLY | O_CLOEXEC));
  sigset_t signals{};
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  return null_ && fcntl(write_end_.get(), F_SETPIPE_SZ, kPipeBytes) >= 0 &&
         pthread_sigmask(SIG_BLOCK, &signals, nullptr) == 0;
}

int64_t Splicer::send(int socket, const msghdr& message) {
  if (!is_refused_ && (write_end_ || open())) {
    const int64_t offered = vmsplice(write_end_.get(), message.msg_iov, message.msg_iovlen, 0);
    const int64_t taken =
        offered > 0 ? splice(read_end_.get(), nullptr, socket, nullptr, offered, 0) : -1;
    const bool works = offered > 0 && (taken >= 0 || errno == EAGAIN);
    // The next socket must find the pipe empty.
    const int64_t left = offered - std::max<int64_t>(taken, 0);
    is_refused_ = !works || (left > 0 && splice(read_end_.get(), nullptr, null_.get(), nullptr,
                                                left, 0) != left);
    if (works) {
      return taken;
    }
  }
  is_refused_ = true;
  return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace lazyshard

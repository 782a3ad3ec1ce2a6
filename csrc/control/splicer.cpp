#include "csrc/control/splicer.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

namespace lazyshard {
namespace {

// A user's pipes may hold 64 MB in all, by default. Past that, the user's new pipes are tiny.
constexpr int kPipeBytes = 256 << 10;

}  // namespace

std::optional<Splicer::Pipe> Splicer::open_pipe() {
  std::array<int, 2> ends{-1, -1};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
    return std::nullopt;
  }
  Pipe pipe{Descriptor(ends[0]), Descriptor(ends[1]),
            Descriptor(open("/dev/null", O_WRONLY | O_CLOEXEC))};
  sigset_t signals{};
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  const bool is_ready = pipe.null && fcntl(ends[1], F_SETPIPE_SZ, kPipeBytes) >= 0 &&
                        pthread_sigmask(SIG_BLOCK, &signals, nullptr) == 0;
  return is_ready ? std::optional(std::move(pipe)) : std::nullopt;
}

int64_t Splicer::send(int socket, const msghdr& message) {
  if (!std::exchange(has_tried_, true)) {
    pipe_ = open_pipe();
  }
  const int64_t offered =
      pipe_ ? vmsplice(pipe_->write_end.get(), message.msg_iov, message.msg_iovlen, 0) : -1;
  if (pipe_ && offered > 0) {
    const int source = pipe_->read_end.get();
    const int64_t taken = splice(source, nullptr, socket, nullptr, offered, 0);
    const bool has_worked = taken >= 0 || errno == EAGAIN;
    // The next socket must find the pipe empty.
    const int64_t left = offered - std::max<int64_t>(taken, 0);
    if (left > 0 && splice(source, nullptr, pipe_->null.get(), nullptr, left, 0) != left) {
      pipe_.reset();
    }
    if (has_worked) {
      return taken;
    }
  }
  return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace lazyshard

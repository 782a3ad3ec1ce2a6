#include "csrc/transport/peer/descriptors.h"

#include <c10/util/error.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "csrc/control/agreement.h"

namespace lazyshard {
namespace {

constexpr int kSocketType = SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK;

struct Mailbox {
  pid_t process;
  socklen_t address_size;
  sockaddr_un address;
};

// The sender's rank, and room for one descriptor.
struct Letter {
  int rank = -1;
  iovec body{&rank, sizeof(rank)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> enclosure{};
  msghdr message{.msg_iov = &body,
                 .msg_iovlen = 1,
                 .msg_control = enclosure.data(),
                 .msg_controllen = enclosure.size()};
};

void check_call(bool succeeded) { TORCH_CHECK(succeeded, c10::utils::str_error(errno)); }

pid_t process_at(const Descriptor& socket) {
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  check_call(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0);
  return credentials.pid;
}

// Bound to no name, the kernel picks one.
Descriptor open_mailbox(Mailbox& mailbox) {
  Descriptor listener(socket(AF_UNIX, kSocketType, 0));
  mailbox = {getpid(), sizeof(sockaddr_un), {.sun_family = AF_UNIX}};
  auto* const address = reinterpret_cast<sockaddr*>(&mailbox.address);
  check_call(listener && bind(listener.get(), address, sizeof(sa_family_t)) == 0 &&
             listen(listener.get(), SOMAXCONN) == 0 &&
             getsockname(listener.get(), address, &mailbox.address_size) == 0);
  return listener;
}

// The letter waits in the socket until the peer accepts, so this never blocks.
void send_descriptor(const Mailbox& to, int rank, const Descriptor& descriptor) {
  const Descriptor connection(socket(AF_UNIX, kSocketType, 0));
  const auto* const address = reinterpret_cast<const sockaddr*>(&to.address);
  check_call(connection && connect(connection.get(), address, to.address_size) == 0);
  TORCH_CHECK(process_at(connection) == to.process, "another process has a peer's socket");
  Letter letter{rank};
  cmsghdr* const header = CMSG_FIRSTHDR(&letter.message);
  *header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(header), &number, sizeof(number));
  check_call(sendmsg(connection.get(), &letter.message, MSG_NOSIGNAL) == sizeof(rank));
}

// Whatever a stranger has sent is dropped.
std::vector<Descriptor> receive_descriptors(const Descriptor& listener,
                                            const std::vector<Mailbox>& mailboxes) {
  std::vector<Descriptor> received(mailboxes.size());
  while (const Descriptor connection{
      accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    Letter letter;
    const bool is_whole =
        recvmsg(connection.get(), &letter.message, MSG_CMSG_CLOEXEC) == sizeof(letter.rank);
    const cmsghdr* const header = CMSG_FIRSTHDR(&letter.message);
    int number = -1;
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS) {
      std::memcpy(&number, CMSG_DATA(header), sizeof(number));
    }
    Descriptor descriptor(number);
    if (is_whole && letter.rank >= 0 && letter.rank < std::ssize(mailboxes) &&
        process_at(connection) == mailboxes[letter.rank].process) {
      received[letter.rank] = std::move(descriptor);
    }
  }
  return received;
}

}  // namespace

std::vector<Descriptor> exchange_descriptors(Channel& channel, const Descriptor& mine,
                                             std::string& error) {
  std::vector<Mailbox> mailboxes(channel.size());
  Descriptor listener;
  error = first_error(channel, "open a Unix socket",
                      [&] { listener = open_mailbox(mailboxes[channel.rank()]); });
  if (!error.empty()) {
    return {};
  }
  all_reduce(channel, std::as_writable_bytes(std::span(mailboxes)), std::bit_or<>(),
             "for the others' sockets");
  error = first_error(channel, "reach its peers' Unix sockets", [&] {
    for (const int peer : channel.peers()) {
      if (mine) {
        send_descriptor(mailboxes[peer], channel.rank(), mine);
      }
    }
  });
  return error.empty() ? receive_descriptors(listener, mailboxes) : std::vector<Descriptor>();
}

}  // namespace lazyshard

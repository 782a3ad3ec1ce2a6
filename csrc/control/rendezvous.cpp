#include "csrc/control/rendezvous.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <c10/util/error.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <deque>
#include <random>
#include <span>

namespace lazyshard {
namespace {

using Token = std::array<uint32_t, 4>;
using Deadline = std::chrono::steady_clock::time_point;

// Connections that have not yet said who they are, beyond one for each rank. The oldest gives way.
constexpr size_t kMaxStrangers = 64;

struct Address {
  sockaddr_storage bytes;
  socklen_t size = sizeof(bytes);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&bytes); }
};

// What a rank puts in the store.
struct Endpoint {
  Address tcp;
  Token token;
  Token local_name;  // Of its Unix socket. The host's other users can list that, but not the token.
};

// The first bytes on a connection.
struct Hello {
  Token token;
  int64_t rank;
};

struct Caller {
  Descriptor socket;
  Hello hello{};
  size_t received = 0;
};

// Takes the result of a call that opens a socket. Empty if that failed for another reason than
// this.
Descriptor within_limit(int socket) {
  TORCH_CHECK_WITH(DistError, socket >= 0 || (errno != EMFILE && errno != ENFILE),
                   "lazyshard: could not open a file descriptor for each rank. Raise `ulimit -Hn`, "
                   "or pass a 2-D DeviceMesh, whose ranks connect to their row and column only.");
  return Descriptor(socket);
}

Descriptor open_socket(int family) {
  return within_limit(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// In the abstract namespace, so it leaves no file behind.
sockaddr_un local_address(const Endpoint& endpoint) {
  sockaddr_un address{.sun_family = AF_UNIX};
  c10::str("lazyshard-", c10::Join("-", endpoint.local_name))
      .copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

// Empty if a sandbox forbids it.
Descriptor listen_locally(const Endpoint& endpoint) {
  Descriptor listener = open_socket(AF_UNIX);
  const sockaddr_un address = local_address(endpoint);
  const bool listens =
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0;
  return listens ? std::move(listener) : Descriptor();
}

// Empty unless the peer is on this host. If it is not, another user could have taken its name.
Descriptor connect_locally(const Endpoint& endpoint) {
  Descriptor socket = open_socket(AF_UNIX);
  const sockaddr_un address = local_address(endpoint);
  ucred owner{};
  socklen_t size = sizeof(owner);
  const bool is_peer =
      connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &owner, &size) == 0 &&
      owner.uid == geteuid();
  return is_peer ? std::move(socket) : Descriptor();
}

// Empty if `address` is not an IP address of this host.
Descriptor listen_on(const sockaddr* address, Endpoint& endpoint) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) {
    return {};
  }
  Descriptor listener = open_socket(address->sa_family);
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (bind(listener.get(), address, size) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), endpoint.tcp.get(), &endpoint.tcp.size) != 0) {
    return {};
  }
  return listener;
}

Descriptor listen_on_interface(const std::string& name, Endpoint& endpoint) {
  ifaddrs* all = nullptr;
  getifaddrs(&all);
  const auto free_all = c10::make_scope_exit([&] { freeifaddrs(all); });
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    if (name == one->ifa_name) {
      if (Descriptor listener = listen_on(one->ifa_addr, endpoint)) {
        return listener;
      }
    }
  }
  return {};
}

Descriptor listen_on_host(const char* name, Endpoint& endpoint) {
  const addrinfo hints{.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* all = nullptr;
  if (getaddrinfo(name, nullptr, &hints, &all) != 0) {
    return {};
  }
  const auto free_all = c10::make_scope_exit([&] { freeaddrinfo(all); });
  for (const addrinfo* one = all; one != nullptr; one = one->ai_next) {
    if (Descriptor listener = listen_on(one->ai_addr, endpoint)) {
      return listener;
    }
  }
  return {};
}

Descriptor listen_as_gloo_would(Endpoint& endpoint) {
  const std::string interfaces = c10::utils::get_env("GLOO_SOCKET_IFNAME").value_or("");
  if (interfaces.size() > 1) {
    return listen_on_interface(interfaces.substr(0, interfaces.find(',')), endpoint);
  }
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  if (Descriptor listener = listen_on_host(host.data(), endpoint)) {
    return listener;
  }
  TORCH_WARN_ONCE(
      "lazyshard: the host's name is not one of its addresses, so only ranks on this "
      "host can connect. For several hosts, set GLOO_SOCKET_IFNAME.");
  return listen_on_host("127.0.0.1", endpoint);
}

// False, with errno set, once the deadline has passed.
bool poll_until(std::vector<pollfd>& sockets, Deadline deadline) {
  constexpr int kSliceMs = 100;
  while (std::chrono::steady_clock::now() < deadline) {
    if (poll(sockets.data(), sockets.size(), kSliceMs) > 0) {
      return true;
    }
  }
  errno = ETIMEDOUT;
  return false;
}

// Leaves the connection in `socket`. False, with errno set, if it fails.
bool introduce(Descriptor& socket, Endpoint& endpoint, int rank, Deadline deadline) {
  const auto connect_over_tcp = [&] {
    socket = open_socket(endpoint.tcp.bytes.ss_family);
    std::vector<pollfd> connected{{socket.get(), POLLOUT, 0}};
    return socket && (connect(socket.get(), endpoint.tcp.get(), endpoint.tcp.size) == 0 ||
                      (errno == EINPROGRESS && poll_until(connected, deadline)));
  };
  const Hello hello{endpoint.token, rank};
  socket = connect_locally(endpoint);
  return (socket || connect_over_tcp()) &&
         send(socket.get(), &hello, sizeof(hello), MSG_NOSIGNAL) == sizeof(hello);
}

void tune(const Descriptor& socket) {
  // A Unix socket's buffer does not grow by itself. The kernel cuts this to net.core.wmem_max.
  constexpr int kLocalBufferBytes = 2 << 20;
  if (const int on = 1; !stays_on_host(socket)) {
    setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  } else {
    setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &kLocalBufferBytes, sizeof(kLocalBufferBytes));
  }
}

// Reads what has come of a caller's hello. False while more is to come.
bool hear(Caller& caller) {
  const ssize_t count =
      recv(caller.socket.get(), reinterpret_cast<char*>(&caller.hello) + caller.received,
           sizeof(Hello) - caller.received, 0);
  if (count <= 0) {
    return count == 0 || (errno != EAGAIN && errno != EINTR);
  }
  caller.received += count;
  return caller.received == sizeof(Hello);
}

// Fills the places of `sockets` above `rank`. Returns one that is still empty at the deadline.
std::optional<size_t> accept_higher_ranks(std::span<const Descriptor> listeners, const Token& token,
                                          int rank, std::vector<Descriptor>& sockets,
                                          Deadline deadline) {
  std::deque<Caller> callers;
  while (true) {
    const auto missing = std::find_if(sockets.begin() + rank + 1, sockets.end(),
                                      [](const Descriptor& socket) { return !socket; });
    if (missing == sockets.end()) {
      return std::nullopt;
    }
    std::vector<pollfd> watched;
    for (const Descriptor& listener : listeners) {
      watched.push_back({listener.get(), POLLIN, 0});
    }
    for (const Caller& caller : callers) {
      watched.push_back({caller.socket.get(), POLLIN, 0});
    }
    if (!poll_until(watched, deadline)) {
      return missing - sockets.begin();
    }
    for (const Descriptor& listener : listeners) {
      if (Descriptor socket = within_limit(
              accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK))) {
        callers.push_back({std::move(socket)});
      }
    }
    std::deque<Caller> undecided;
    for (Caller& caller : callers) {
      if (!hear(caller)) {
        undecided.push_back(std::move(caller));
      } else if (const Hello& hello = caller.hello;
                 caller.received == sizeof(Hello) && hello.token == token && rank < hello.rank &&
                 hello.rank < std::ssize(sockets) && !sockets[hello.rank]) {
        sockets[hello.rank] = std::move(caller.socket);
      }
    }
    callers = std::move(undecided);
    while (callers.size() > sockets.size() + kMaxStrangers) {
      callers.pop_front();
    }
  }
}

}  // namespace

std::vector<Descriptor> connect_ranks(c10d::Store& store, int rank,
                                      const std::vector<int>& global_ranks,
                                      std::chrono::milliseconds timeout) {
  constexpr const char* kFix =
      " Set GLOO_SOCKET_IFNAME to a network interface over which all ranks reach one another.";
  if (c10::utils::get_env("GLOO_DEVICE_TRANSPORT") == "TCP_TLS") {
    TORCH_WARN_ONCE(
        "lazyshard: GLOO_DEVICE_TRANSPORT=TCP_TLS does not apply to lazyshard's own connections, "
        "which carry weights and gradients and are not encrypted.");
  }
  const Deadline deadline = std::chrono::steady_clock::now() + timeout;
  Endpoint mine{};
  std::random_device random;
  std::ranges::generate(mine.token, std::ref(random));
  std::ranges::generate(mine.local_name, std::ref(random));
  const std::array listeners{listen_as_gloo_would(mine), listen_locally(mine)};
  const auto* bytes = reinterpret_cast<const uint8_t*>(&mine);
  store.set(std::to_string(rank), std::vector(bytes, bytes + (listeners[0] ? sizeof(mine) : 0)));

  std::vector<std::string> keys;
  keys.reserve(global_ranks.size());
  for (size_t peer = 0; peer < global_ranks.size(); ++peer) {
    keys.push_back(std::to_string(peer));
  }
  store.wait(keys, timeout);
  const std::vector<std::vector<uint8_t>> endpoints = store.multiGet(keys);
  for (size_t peer = 0; peer < endpoints.size(); ++peer) {
    TORCH_CHECK_WITH(DistError, endpoints[peer].size() == sizeof(Endpoint), "lazyshard: rank ",
                     global_ranks[peer], " could not open a port for the other ranks.", kFix);
  }

  std::vector<Descriptor> sockets(global_ranks.size());
  for (int peer = 0; peer < rank; ++peer) {
    Endpoint theirs{};
    std::memcpy(&theirs, endpoints[peer].data(), sizeof(theirs));
    if (!introduce(sockets[peer], theirs, rank, deadline)) {
      const std::string reason = c10::utils::str_error(errno);
      TORCH_CHECK_WITH(DistError, false, "lazyshard: rank ", global_ranks[rank],
                       " could not connect to rank ", global_ranks[peer], " (", reason, ").", kFix);
    }
  }
  const auto missing = accept_higher_ranks(listeners, mine.token, rank, sockets, deadline);
  TORCH_CHECK_WITH(DistError, !missing, "lazyshard: rank ", global_ranks[rank],
                   " timed out waiting for rank ", global_ranks[missing.value_or(0)],
                   " to connect.", kFix);
  for (const Descriptor& socket : sockets) {
    if (socket) {
      tune(socket);
    }
  }
  return sockets;
}

bool stays_on_host(const Descriptor& socket) {
  Address own{};
  return getsockname(socket.get(), own.get(), &own.size) == 0 && own.bytes.ss_family == AF_UNIX;
}

}  // namespace lazyshard

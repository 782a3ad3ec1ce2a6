#include "csrc/transport/unshared_sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>

namespace lazyshard {
namespace {

using Sockets = std::map<ino_t, int>;  // Descriptors are reused, so the inode says which it is.

bool is_tcp_connection(int descriptor) {
  sockaddr_storage peer{};
  socklen_t size = sizeof(peer);
  return getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
         (peer.ss_family == AF_INET || peer.ss_family == AF_INET6);
}

// gloo does not tell its descriptors.
Sockets open_sockets() {
  Sockets sockets;
  DIR* folder = opendir("/proc/self/fd");
  if (folder == nullptr) {
    return sockets;
  }
  while (const dirent* entry = readdir(folder)) {
    struct stat status {};
    if (fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 && S_ISSOCK(status.st_mode)) {
      sockets.emplace(status.st_ino, std::atoi(entry->d_name));
    }
  }
  closedir(folder);
  return sockets;
}

struct Unshared {
  std::mutex mutex;
  Sockets sockets;

  // In a child. Their numbers stay taken, since gloo's objects there still hold them.
  void close_all() const {
    const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (const auto& [inode, descriptor] : sockets) {
      struct stat status {};
      if (fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) && status.st_ino == inode) {
        dup3(nothing, descriptor, O_CLOEXEC);
      }
    }
    close(nothing);
  }
};

Unshared& unshared() {
  static Unshared* const all = [] {
    pthread_atfork([] { unshared().mutex.lock(); }, [] { unshared().mutex.unlock(); },
                   [] {
                     unshared().close_all();
                     unshared().mutex.unlock();
                   });
    return new Unshared();
  }();
  return *all;
}

}  // namespace

void with_unshared_sockets(c10::function_ref<void()> connect) {
  const Sockets before = open_sockets();
  connect();
  const std::lock_guard lock(unshared().mutex);
  const Sockets after = open_sockets();
  Sockets& sockets = unshared().sockets;
  std::erase_if(sockets, [&](const auto& entry) { return !after.contains(entry.first); });
  for (const auto& [inode, descriptor] : after) {
    if (!before.contains(inode) && is_tcp_connection(descriptor)) {
      sockets.emplace(inode, descriptor);
    }
  }
}

}  // namespace lazyshard

#include "csrc/process/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <list>
#include <set>
#include <utility>

namespace lazyshard {
namespace {

struct ForkHandlers {
  std::mutex mutex;
  std::list<std::mutex> held_over_forks;
  std::set<int> descriptors;
  int depth = 0;

  void before() {
    mutex.lock();
    for (std::mutex& other : held_over_forks) {
      other.lock();
    }
  }

  void in_parent() {
    for (std::mutex& other : held_over_forks) {
      other.unlock();
    }
    mutex.unlock();
  }

  void in_child() {
    ++depth;
    for (const int number : std::exchange(descriptors, {})) {
      close(number);
    }
    in_parent();
  }
};

// Never destroyed: threads may outlive static destructors.
ForkHandlers& fork_handlers() {
  static ForkHandlers* const all = [] {
    pthread_atfork([] { fork_handlers().before(); }, [] { fork_handlers().in_parent(); },
                   [] { fork_handlers().in_child(); });
    return new ForkHandlers();
  }();
  return *all;
}

}  // namespace

int fork_depth() { return fork_handlers().depth; }

std::mutex& make_fork_safe_mutex() {
  const std::lock_guard lock(fork_handlers().mutex);
  return fork_handlers().held_over_forks.emplace_back();
}

Descriptor::Descriptor(int number) : number_(number), fork_depth_(fork_depth()) {
  if (number_ >= 0) {
    const std::lock_guard lock(fork_handlers().mutex);
    fork_handlers().descriptors.insert(number_);
  }
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : number_(std::exchange(other.number_, -1)), fork_depth_(other.fork_depth_) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  std::swap(fork_depth_, other.fork_depth_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0 && fork_depth_ == fork_depth()) {
    const std::lock_guard lock(fork_handlers().mutex);
    fork_handlers().descriptors.erase(number_);
    close(number_);
  }
}

}  // namespace lazyshard

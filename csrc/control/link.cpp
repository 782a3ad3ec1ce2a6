#include "csrc/control/link.h"

#include <c10/util/error.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "csrc/control/rendezvous.h"

namespace lazyshard {
namespace {

constexpr std::chrono::milliseconds kFlushTime{200};

}  // namespace

Link::Link(std::vector<Descriptor> sockets) {
  for (Descriptor& socket : sockets) {
    const bool lends = socket && stays_on_host(socket);
    connections_.push_back(socket ? std::make_unique<Connection>(std::move(socket), lends)
                                  : nullptr);
  }
}

void Link::start(Listener listener) {
  listener_ = std::move(listener);
  wake_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  TORCH_CHECK(wake_, "lazyshard: could not open a file descriptor. Raise `ulimit -n`.");
  thread_ = std::thread([this] { run(); });
}

void Link::close() {
  if (thread_.joinable()) {
    closing_ = true;
    wake();
    thread_.join();
  }
}

OperationPtr Link::send(int peer, Tag tag, Pieces bytes, std::shared_ptr<void> owner) {
  OperationPtr operation(new Operation{std::move(bytes), std::move(owner)});
  connections_[peer]->send(tag, operation);
  wake_if_needed(*connections_[peer]);
  return operation;
}

OperationPtr Link::receive(int peer, Tag tag, Pieces bytes, std::shared_ptr<void> owner) {
  OperationPtr operation(new Operation{std::move(bytes), std::move(owner)});
  connections_[peer]->receive(tag, operation);
  wake_if_needed(*connections_[peer]);
  return operation;
}

bool Link::send_message(int peer, std::vector<std::byte> bytes) {
  const auto owner = std::make_shared<std::vector<std::byte>>(std::move(bytes));
  const OperationPtr operation(new Operation{Pieces({owner->data(), std::ssize(*owner)}), owner});
  connections_[peer]->send_message(operation);
  wake_if_needed(*connections_[peer]);
  return operation->state != Operation::State::kFailed;
}

// The thread asks about room in a socket only while it has a backlog.
void Link::wake_if_needed(const Connection& connection) {
  if (connection.has_backlog()) {
    wake();
  }
}

void Link::wake() { eventfd_write(wake_.get(), 1); }

Operation::State Link::wait(const Operation& operation,
                            std::chrono::steady_clock::time_point deadline) {
  const auto has_ended = [&] { return operation.state != Operation::State::kPending; };
  if (!has_ended()) {
    Waiter waiter{&operation};
    std::unique_lock lock(mutex_);
    waiters_.push_back(&waiter);
    waiter.ended.wait_until(lock, deadline, has_ended);
    std::erase(waiters_, &waiter);
  }
  return operation.state;
}

void Link::wake_waiters() {
  const std::lock_guard lock(mutex_);
  for (Waiter* waiter : waiters_) {
    if (waiter->operation->state != Operation::State::kPending) {
      waiter->ended.notify_one();
    }
  }
}

void Link::poll_once(std::chrono::steady_clock::time_point deadline) {
  std::vector<pollfd> watched;
  watched.reserve(connections_.size() + 1);
  for (const auto& connection : connections_) {
    if (connection && !connection->is_closed()) {
      const auto events = static_cast<short>(connection->has_backlog() ? POLLIN | POLLOUT : POLLIN);
      watched.push_back({connection->socket(), events, 0});
    } else {
      watched.push_back({-1, 0, 0});
    }
  }
  watched.push_back({wake_.get(), POLLIN, 0});
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  if (poll(watched.data(), watched.size(), std::max<int>(0, left.count())) <= 0) {
    return;
  }
  if (eventfd_t count = 0; watched.back().revents != 0) {
    eventfd_read(wake_.get(), &count);
  }
  for (int peer = 0; peer < std::ssize(connections_); ++peer) {
    const short events = watched[peer].revents;
    if ((events & POLLOUT) != 0) {
      connections_[peer]->write(splicer_);
    }
    if ((events & ~POLLOUT) != 0) {
      connections_[peer]->read([&](auto bytes) { listener_.on_message(peer, bytes); });
    }
  }
  wake_waiters();
}

void Link::run() {
  const auto now = std::chrono::steady_clock::now;
  for (auto beat = now() + std::chrono::seconds(1); !closing_;) {
    poll_once(beat);
    if (now() >= beat) {
      beat = now() + std::chrono::seconds(1);
      listener_.every_second();
    }
  }

  // Closing a socket that has unread data resets it, and drops what it has yet to send. So this
  // reads on until each peer has seen the end, and closed its own side.
  const auto poll_while_any = [&](auto is_busy) {
    const auto deadline = now() + kFlushTime;
    while (now() < deadline && std::ranges::any_of(connections_, [&](const auto& connection) {
             return connection && is_busy(*connection);
           })) {
      poll_once(deadline);
    }
  };
  const auto for_each = [&](void (Connection::*step)()) {
    for (const auto& connection : connections_) {
      if (connection) {
        ((*connection).*step)();
      }
    }
  };
  poll_while_any([](Connection& connection) { return connection.is_sending(); });
  for_each(&Connection::shut_down);
  poll_while_any([](const Connection& connection) { return !connection.is_closed(); });
  for_each(&Connection::close);
  wake_waiters();
}

}  // namespace lazyshard

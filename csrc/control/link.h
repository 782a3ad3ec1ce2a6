#pragma once

#include <condition_variable>
#include <thread>

#include "csrc/control/connection.h"

namespace lazyshard {

// A connection to each other rank, and the thread that drives them. A sender writes what the socket
// takes at once, and that thread does the rest. It never waits for a device or for another rank.
class Link {
 public:
  // Both run on the link's thread.
  struct Listener {
    std::function<void(int peer, std::span<const std::byte>)> on_message;
    std::function<void()> every_second;
  };

  // One socket for each rank; this rank's own is empty.
  explicit Link(std::vector<Descriptor> sockets);
  ~Link() { close(); }

  void start(Listener listener);
  // Gives the last frames a moment to leave, and then fails all that is pending.
  void close();

  // Those between two ranks under one tag are matched in order, and must be of equal size.
  OperationPtr send(int peer, Tag tag, Pieces bytes, std::shared_ptr<void> owner);
  OperationPtr receive(int peer, Tag tag, Pieces bytes, std::shared_ptr<void> owner);
  void cancel(int peer, const OperationPtr& receive) { connections_[peer]->cancel(receive); }
  // False if the peer is gone.
  bool send_message(int peer, std::vector<std::byte> bytes);

  // Returns when `operation` has ended, or at the deadline.
  Operation::State wait(const Operation& operation, std::chrono::steady_clock::time_point deadline);

 private:
  void run();
  void poll_once(std::chrono::steady_clock::time_point deadline);
  void wake_if_needed(const Connection& connection);
  void wake();
  void wake_waiters();

  std::vector<std::unique_ptr<Connection>> connections_;
  Splicer splicer_;
  Descriptor wake_;
  Listener listener_;
  std::atomic<bool> closing_ = false;
  std::thread thread_;

  struct Waiter {
    const Operation* operation;
    std::condition_variable ended{};
  };
  std::mutex mutex_;
  std::vector<Waiter*> waiters_;
};

}  // namespace lazyshard

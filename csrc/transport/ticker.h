#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

namespace lazyshard {

// Gives gloo's sends and receives a wait that can be resumed. They cannot be polled, and a wait
// that times out closes every connection of the context. An aborted wait does no harm, so a thread
// aborts those that have lasted a tick.
class Ticker {
 public:
  Ticker() : thread_([this] { run(); }) {}
  ~Ticker();

  // True if `work` completed, false after one or two ticks. Throws if it failed.
  bool wait(c10d::Work& work);

  // Long enough that gloo's own timeout never fires.
  static constexpr std::chrono::hours kForever{24 * 365};

 private:
  struct Waiter {
    c10d::Work* work;
    bool seen = false;
  };

  void run();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::list<Waiter> waiters_;
  int idle_ticks_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace lazyshard

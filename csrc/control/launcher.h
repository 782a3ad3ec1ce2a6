#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace lazyshard {

// A thread that runs jobs in order. It starts with the first. Its owner's lock guards push().
class Launcher {
 public:
  ~Launcher() { stop(); }

  // A job must not throw, and must own all that it uses: one that is stuck is left behind.
  void push(std::function<void()> job);
  void stop();

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
    bool is_stopping = false;
    bool has_stopped = false;

    void serve();
  };

  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace lazyshard

#pragma once

#include <mutex>

namespace lazyshard {

// How many forks lie between the first process and this one. Cheaper to read than getpid().
int fork_depth();

// A mutex that is never destroyed, and that a forked child finds unlocked whichever thread held it.
std::mutex& make_fork_safe_mutex();

// Owns a file descriptor that forked children do not inherit. Peers learn of a rank's death when
// its connections close, and a DataLoader's workers would hold them open.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number);  // Negative for none.
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
  int fork_depth_ = 0;
};

}  // namespace lazyshard

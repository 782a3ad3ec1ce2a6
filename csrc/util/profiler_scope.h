#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <chrono>

namespace lazyshard {

// Shows in the profiler as "lazyshard::<verb> <subject>", and adds its duration to `total`.
class ProfilerScope {
 public:
  ProfilerScope(std::string_view verb, std::string_view subject,
                std::atomic<int64_t>* total_ns = nullptr)
      : record_(at::RecordScope::USER_SCOPE), total_ns_(total_ns), start_(Clock::now()) {
    if (record_.isActive()) {
      record_.before(c10::str("lazyshard::", verb, " ", subject));
    }
  }
  ~ProfilerScope() {
    if (total_ns_ != nullptr) {
      *total_ns_ += std::chrono::nanoseconds(Clock::now() - start_).count();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  at::RecordFunction record_;
  std::atomic<int64_t>* total_ns_;
  Clock::time_point start_;
};

}  // namespace lazyshard

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace lazyshard {

// What has been done on behalf of one model. Its gradients and optimizer state count too.
struct Counters {
  int64_t model = 0;  // Which, among those of this process.
  std::atomic<int64_t> window_bytes = 0;
  std::atomic<int64_t> gathered_bytes = 0;
  std::atomic<int64_t> peak_gathered_bytes = 0;
  std::atomic<int64_t> gathers = 0;
  std::atomic<int64_t> planned_gathers = 0;
  std::atomic<int64_t> prefetched_gathers = 0;
  std::atomic<int64_t> gather_wait_ns = 0;
  std::atomic<int64_t> reduction_wait_ns = 0;
  std::atomic<int64_t> received_bytes = 0;
  std::atomic<int64_t> row_reads = 0;
  std::atomic<int64_t> requests = 0;
  std::atomic<int64_t> reductions = 0;
  std::atomic<int64_t> averages = 0;     // Gradients after which all ranks are to step.
  std::atomic<bool> is_uneven = false;   // Some ranks had joined when the last were averaged.
  std::atomic<bool> has_warned = false;  // Of a step on a private parameter.
  bool may_be_edited = false;            // Through local_shard. The context's lock guards it.

  void add_gathered(int64_t bytes) {
    const int64_t now = gathered_bytes += bytes;
    int64_t peak = peak_gathered_bytes;
    while (now > peak && !peak_gathered_bytes.compare_exchange_weak(peak, now)) {
    }
  }
};

// Counts a whole copy as gathered for as long as it lives.
class GatheredBytes {
 public:
  GatheredBytes(std::shared_ptr<Counters> counters, int64_t bytes)
      : counters_(std::move(counters)), bytes_(bytes) {
    counters_->add_gathered(bytes_);
  }
  GatheredBytes(GatheredBytes&&) noexcept = default;
  GatheredBytes& operator=(GatheredBytes&&) = delete;
  ~GatheredBytes() {
    if (counters_) {
      counters_->add_gathered(-bytes_);
    }
  }

 private:
  std::shared_ptr<Counters> counters_;
  int64_t bytes_;
};

}  // namespace lazyshard

// What lazyshard's peer transport asks of a driver. A post stores its stream's clock beside the
// counter, and a wait merges it.

#include "csrc/device/peer_driver.h"

#include <torch/library.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <list>
#include <map>
#include <thread>

#include "arenas.h"
#include "counts.h"
#include "memory.h"

namespace sim {
namespace {

using lazyshard::Span;

struct Signal {
  struct Post {
    std::atomic<uint32_t> count;
    pid_t process;
    size_t size;
    std::array<SharedMoment, 500> clock;
  };

  std::atomic<uint32_t> reached;
  std::array<Post, 8> posts;  // The last few.

  bool has_reached(uint32_t count) const { return static_cast<int32_t>(reached - count) >= 0; }
};

Signal& as_signal(std::byte* address) { return *reinterpret_cast<Signal*>(address); }

// Posts that are behind a job, and waits that are not over. A thread looks at them while there are
// any.
class Pending {
 public:
  // `advance` returns whether it is done. A signal's steps are done in order.
  void add(Signal* signal, std::function<bool()> advance) {
    const std::lock_guard lock(mutex_);
    if (std::ranges::count(steps_, signal, &Step::signal) == 0 && advance()) {
      return;
    }
    steps_.push_back({signal, std::move(advance)});
    if (!std::exchange(is_running_, true)) {
      std::thread([this] { run(); }).detach();
    }
  }

  bool any_in(Span memory) {
    const std::lock_guard lock(mutex_);
    advance_all();
    return std::erase_if(steps_, [&](const Step& step) {
             const auto* address = reinterpret_cast<std::byte*>(step.signal);
             return memory.data <= address && address < memory.data + memory.size;
           }) > 0;
  }

 private:
  struct Step {
    Signal* signal;
    std::function<bool()> advance;
  };

  void advance_all() {
    std::vector<Signal*> blocked;
    steps_.remove_if([&](const Step& step) {
      const bool is_done = std::ranges::count(blocked, step.signal) == 0 && step.advance();
      blocked.push_back(is_done ? nullptr : step.signal);
      return is_done;
    });
  }

  void run() {
    while (true) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      const std::lock_guard lock(mutex_);
      advance_all();
      if (steps_.empty()) {
        is_running_ = false;
        return;
      }
    }
  }

  std::mutex mutex_;
  std::list<Step> steps_;
  bool is_running_ = false;
};

class Driver final : public lazyshard::PeerDriver {
 public:
  // "denied": mapping a peer's memory fails. "broken": that works, but copies bring nothing.
  // "silent": a post never arrives.
  std::string fault;

  int64_t granularity(c10::Device /*device*/) override { return int64_t{64} << 10U; }
  Span reserve(c10::Device /*device*/, int64_t size) override {
    return {reserve_addresses(size), size};
  }
  void unreserve(c10::Device /*device*/, Span /*addresses*/) override {}

  int create(c10::Device /*device*/, Span place) override {
    ++counts().allocator_misses;
    before_driver_call("to allocate memory");
    return create_segment(place.data, place.size);
  }
  void map(c10::Device /*device*/, Span place, int descriptor) override {
    TORCH_CHECK(fault != "denied", "sim: there is no peer access");
    map_segment(place.data, place.size, descriptor, /*writable=*/false);
  }
  void unmap(c10::Device /*device*/, Span place) override { unmap_segment(place.data); }

  int64_t signal_bytes() override { return sizeof(Signal); }
  std::byte* pin(c10::Device /*device*/, Span host) override { return host.data; }
  void unpin(c10::Device /*device*/, Span host) override {
    if (pending_.any_in(host)) {
      keep_violation("signals were unpinned under a stream that uses them.");
    }
  }

  void post(c10::Device /*device*/, std::byte* address, uint32_t count) override {
    ++counts().launches;
    Signal& signal = as_signal(address);
    const Launch launch("a post", current_stream());
    if (const Clock last = swap_own_clock(&signal, count, launch.clock);
        count > 1 && !launch.clock.covers(last)) {
      violation("signal race: a post may land before the one before it. A wait is missing.");
    }
    const std::vector<SharedMoment> clock = share(launch.clock);
    Signal::Post& post = signal.posts[count % signal.posts.size()];
    TORCH_CHECK(clock.size() <= post.clock.size(), "sim: too many streams have used arenas");
    post.size = std::ranges::copy(clock, post.clock.begin()).out - post.clock.begin();
    post.process = getpid();
    post.count = count;
    if (fault != "silent") {
      pending_.add(&signal, [&signal, launch, count] {
        const bool is_due = is_idle(launch.clock);
        if (is_due) {
          signal.reached = count;
        }
        return is_due;
      });
    }
  }

  void await(c10::Device /*device*/, std::byte* address, uint32_t count) override {
    ++counts().launches;
    Signal& signal = as_signal(address);
    const Signal::Post& post = signal.posts[count % signal.posts.size()];
    if (post.count != count) {
      violation("a stream waits for a signal that no host has promised.");
    }
    if (!keeps_wait(current_stream(), "signals")) {
      return;
    }
    Clock clock;
    for (const SharedMoment moment : std::span(post.clock).first(post.size)) {
      clock.include(localize(moment));
    }
    if (post.process == getpid()) {
      clock.merge(own_clock(&signal, count));
    }
    order_after(current_stream(), clock);
    if (!signal.has_reached(count)) {
      const auto job = std::make_shared<Job>(
          Job{Launch("a wait", current_stream()), {}, c10::str("a wait for signal ", count)});
      start_job(job);
      pending_.add(&signal, [&signal, job, count] {
        const bool is_over = signal.has_reached(count);
        if (is_over) {
          finish_job(job, nullptr);
        }
        return is_over;
      });
    }
  }

  void copy(c10::Device /*device*/, std::span<const Copy> copies) override {
    ++counts().launches;
    const Launch launch("a batch of copies", current_stream());
    for (const auto& [to, from] : copies) {
      TORCH_CHECK(from.size > 0, "sim: a copy in a batch is empty");
      touch(launch, {Footprint(from.data, from.size), false});
      touch(launch, {Footprint(to, from.size), true});
      if (fault != "broken") {
        std::memcpy(twin_of(to), twin_of(from.data), from.size);
      }
    }
  }

 private:
  // The whole clocks of this process's posts.
  Clock own_clock(Signal* signal, uint32_t count) {
    const std::lock_guard lock(mutex_);
    return own_clocks_[{signal, count % signal->posts.size()}];
  }
  // Returns that of the post before.
  Clock swap_own_clock(Signal* signal, uint32_t count, const Clock& clock) {
    Clock last = own_clock(signal, count - 1);
    const std::lock_guard lock(mutex_);
    own_clocks_[{signal, count % signal->posts.size()}] = clock;
    return last;
  }

  Pending pending_;
  std::mutex mutex_;
  std::map<std::pair<Signal*, size_t>, Clock> own_clocks_;
};

Driver& driver() {
  static auto* const instance = new Driver;
  return *instance;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sim, library) {
  library.def("_lazyshard_peer_driver", [] {
    return std::bit_cast<int64_t>(static_cast<lazyshard::PeerDriver*>(&driver()));
  });
  library.def("set_peer_fault", [](std::string fault) { driver().fault = std::move(fault); });
  // For the device's own tests, which give the address of zeroed memory.
  library.def("post", [](int64_t address, int64_t count) {
    driver().post(the_device(), std::bit_cast<std::byte*>(address), count);
  });
  library.def("await_signal", [](int64_t address, int64_t count) {
    driver().await(the_device(), std::bit_cast<std::byte*>(address), count);
  });
}

}  // namespace sim

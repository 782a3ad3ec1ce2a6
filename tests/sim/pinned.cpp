#include "pinned.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <list>
#include <map>
#include <mutex>

namespace sim {
namespace {

using Bytes = std::vector<std::byte>;
using PinnedMemory = std::shared_ptr<c10::DataPtr>;

constexpr std::byte kPoison{0xFF};  // NaN as a float, -1 as an integer.

struct PendingCopy {
  Moment moment;
  Access access;
  Bytes value;
  PinnedMemory memory;  // So freeing early is safe, as with CUDA's caching host allocator.
};

Bytes load(const Footprint& bytes) {
  Bytes value;
  for (const std::byte* run : bytes.runs()) {
    value.insert(value.end(), run, run + bytes.run_length());
  }
  return value;
}

void land(const PendingCopy& copy) {
  const std::byte* from = copy.value.data();
  for (std::byte* run : copy.access.bytes.runs()) {
    std::memcpy(run, from, copy.access.bytes.run_length());
    from += copy.access.bytes.run_length();
  }
}

void poison(const PendingCopy& copy) {
  for (std::byte* run : copy.access.bytes.runs()) {
    std::fill_n(run, copy.access.bytes.run_length(), kPoison);
  }
}

void check_untouched(const PendingCopy& copy) {
  const bool writes = copy.access.writes;
  if (load(copy.access.bytes) != (writes ? Bytes(copy.value.size(), kPoison) : copy.value)) {
    violation(c10::str("host race: the pinned ", writes ? "destination" : "source",
                       " of a non-blocking copy on stream ", copy.moment.stream,
                       " changed before the host had synchronized past that copy."));
  }
}

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    refuse_service_thread("pinned memory");
    before_driver_call("to pin memory");
    auto memory = std::make_shared<c10::DataPtr>(c10::GetDefaultCPUAllocator()->allocate(size));
    auto* const data = static_cast<std::byte*>(memory->get());
    if (data != nullptr) {
      const std::lock_guard lock(mutex_);
      regions_[data] = {data + size, std::move(memory)};
    }
    return {data, data, &unpin, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  PinnedMemory memory_at(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto* const data = static_cast<const std::byte*>(pointer);
    const auto next = regions_.upper_bound(data);
    const bool inside = next != regions_.begin() && data < std::prev(next)->second.end;
    return inside ? std::prev(next)->second.memory : nullptr;
  }

  void enqueue(const Launch& launch, const Access& access, c10::function_ref<void()> copy) {
    PinnedMemory memory = memory_at(access.bytes.begin());
    const std::lock_guard lock(mutex_);
    for (const PendingCopy& earlier : pending_) {
      if (!launch.clock.covers(earlier.moment) && access.conflicts_with(earlier.access)) {
        violation(c10::str("stream race: copies on streams ", earlier.moment.stream, " and ",
                           launch.moment.stream, " share pinned memory. A wait is missing."));
      }
    }
    // Unlike the host, this copy sees what earlier ones have written, and may overwrite their
    // source.
    for_each_write(access.bytes, land);
    std::erase_if(pending_, [&](const PendingCopy& earlier) {
      const bool overwritten = !earlier.access.writes && access.conflicts_with(earlier.access);
      if (overwritten) {
        check_untouched(earlier);
      }
      return overwritten;
    });
    copy();
    pending_.push_back({launch.moment, access, load(access.bytes), std::move(memory)});
    for_each_write(access.bytes, poison);
  }

  void settle() {
    const Clock host = clock_of_host();
    const std::lock_guard lock(mutex_);
    for (auto next = pending_.begin(); next != pending_.end();) {
      if (!host.covers(next->moment)) {
        ++next;
        continue;
      }
      const PendingCopy copy = std::move(*next);
      next = pending_.erase(next);
      check_untouched(copy);
      if (copy.access.writes) {
        land(copy);
        for_each_write(copy.access.bytes, poison);
      }
    }
  }

 private:
  struct Region {
    const std::byte* end;
    PinnedMemory memory;
  };

  static void unpin(void* data) {
    auto& self = static_cast<PinnedAllocator&>(pinned_allocator());
    const std::lock_guard lock(self.mutex_);
    self.regions_.erase(static_cast<std::byte*>(data));
  }

  void for_each_write(const Footprint& bytes, void (*action)(const PendingCopy&)) {
    for (const PendingCopy& copy : pending_) {
      if (copy.access.writes && copy.access.bytes.overlaps(bytes)) {
        action(copy);
      }
    }
  }

  std::mutex mutex_;
  std::map<const std::byte*, Region> regions_;
  std::list<PendingCopy> pending_;
};

PinnedAllocator& pinned() {
  static auto* const instance = new PinnedAllocator;
  return *instance;
}

}  // namespace

c10::Allocator& pinned_allocator() { return pinned(); }

bool is_pinned(const void* pointer) { return pinned().memory_at(pointer) != nullptr; }

void copy_with_pinned(const Launch& launch, const Access& access, c10::function_ref<void()> copy) {
  pinned().enqueue(launch, access, copy);
}

void settle_pinned_copies() { pinned().settle(); }

}  // namespace sim

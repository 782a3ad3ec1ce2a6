#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string_view>

#include "arenas.h"
#include "counts.h"

namespace sim {
namespace {

constexpr size_t kCapacity = size_t{8} << 30U;
constexpr size_t kArenaAddresses = size_t{1} << 40U;  // They follow the allocator's.
constexpr size_t kGranule = 512;

std::byte* reserve(int protection) {
  void* const start = mmap(nullptr, kCapacity + kArenaAddresses, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(start != MAP_FAILED && mprotect(start, kCapacity, protection) == 0,
              "sim: cannot reserve the device's address space");
  return static_cast<std::byte*>(start);
}

std::byte* const device_base = reserve(PROT_NONE);
std::byte* const twin_base = reserve(PROT_READ | PROT_WRITE);
struct sigaction earlier_fault_handler;

void explain_fault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const auto* address = static_cast<const std::byte*>(info->si_addr);
  if (device_base <= address && address < device_base + kCapacity + kArenaAddresses) {
    constexpr std::string_view kWhy =
        "sim: the host touched device memory. Use an op on the device, or copy to the CPU first.\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kWhy.data(), kWhy.size());
  }
  sigaction(SIGSEGV, &earlier_fault_handler, nullptr);  // The fault repeats, and goes there.
}

struct Record {
  Access access;
  Moment moment;
  const char* name;
  bool stale = false;  // It was made before the block was last freed.
};

struct Block {
  size_t capacity = 0;
  StreamId stream = 0;
  size_t requested = 0;  // Zero while the block is free.
  std::set<StreamId> other_streams;
  std::vector<Moment> busy_until;
  std::vector<Record> records;
};

size_t rounded(size_t size) { return (size + kGranule - 1) / kGranule * kGranule; }

// Two threads may launch on one stream in another order than they reach this point.
bool is_ordered(const Launch& launch, const Record& record) {
  return launch.moment.stream == record.moment.stream || launch.clock.covers(record.moment);
}

[[noreturn]] void report_race(const Launch& launch, const Access& access, const Record& record) {
  const std::string what = c10::str(launch.name, " on stream ", launch.moment.stream,
                                    access.writes ? " writes" : " reads", " memory that ",
                                    record.name, " on stream ", record.moment.stream,
                                    " may still be ", record.access.writes ? "writing" : "reading");
  violation(record.stale ? c10::str("block reused too early: ", what,
                                    " for a tensor since freed. A record_stream is missing, or a "
                                    "wait between the stream that allocates and the other.")
                         : c10::str("stream race: ", what, ". A wait is missing."));
}

// As on CUDA, a block belongs to the stream that allocated it, which may have it back at once.
class CachingAllocator final : public c10::DeviceAllocator {
 public:
  CachingAllocator() {
    struct sigaction action {};
    action.sa_sigaction = explain_fault;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, &earlier_fault_handler);
  }

  c10::DataPtr allocate(size_t size) override {
    if (size == 0) {
      return {nullptr, nullptr, &free_block, the_device()};
    }
    refuse_service_thread("allocated memory");
    std::unique_lock lock(mutex_);
    TORCH_CHECK_WITH(OutOfMemoryError, size <= free_bytes(), "sim: out of memory");
    reclaim();
    std::byte* data = cached_block(rounded(size), current_stream());
    if (data == nullptr) {
      ++counts().allocator_misses;
      lock.unlock();
      before_driver_call("to allocate memory");
      lock.lock();
      data = new_block(rounded(size), current_stream());
    }
    blocks_.at(data).requested = size;
    count(size, &Stat::increase);
    return {data, data, &free_block, the_device()};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

  void copy_data(void* to, const void* from, size_t size) const override {
    const Launch launch("a storage copy", current_stream());
    touch(launch, {{from, size}, false});
    touch(launch, {{to, size}, true});
    if (size > 0) {
      std::memcpy(twin_of(to), twin_of(from), size);
    }
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    if (pointer.get() == nullptr || pointer.get_deleter() != &free_block) {
      return;  // CUDA too ignores memory that it did not hand out, such as from_blob's.
    }
    const std::lock_guard lock(mutex_);
    Block& block = blocks_.at(static_cast<std::byte*>(pointer.get()));
    if (stream.id() != block.stream) {
      block.other_streams.insert(stream.id());
    }
  }

  void check(const Launch& launch, const Access& access) {
    const std::lock_guard lock(mutex_);
    std::vector<Record>& records = block_under(launch, access.bytes).records;
    for (const Record& record : records) {
      if (!is_ordered(launch, record) && access.conflicts_with(record.access)) {
        report_race(launch, access, record);
      }
    }
    // A record can go once whatever would race with it would race with this access too.
    std::erase_if(records, [&](const Record& record) {
      return launch.host.covers(record.moment) ||
             (launch.clock.covers(record.moment) && (access.writes || !record.access.writes) &&
              access.bytes.contains(record.access.bytes));
    });
    records.push_back({access, launch.moment, launch.name});
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override { before_driver_call("to free memory"); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {
    reset(&Stat::reset_accumulated);
  }
  void resetPeakStats(c10::DeviceIndex /*device*/) override { reset(&Stat::reset_peak); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*device*/) override {
    const std::lock_guard lock(mutex_);
    return {free_bytes(), size_};
  }

  void set_size(size_t bytes) { size_ = bytes; }

 private:
  using Stat = c10::CachingAllocator::Stat;

  // As if every cached block could be split or given back.
  size_t free_bytes() const {
    return size_ - std::min<size_t>(size_, stats_.allocated_bytes[0].current);
  }

  static void free_block(void* data) {
    if (data != nullptr) {
      static_cast<CachingAllocator&>(device_allocator()).release(static_cast<std::byte*>(data));
    }
  }

  void release(std::byte* data) {
    const std::lock_guard lock(mutex_);
    Block& block = blocks_.at(data);
    count(std::exchange(block.requested, 0), &Stat::decrease);
    for (Record& record : block.records) {
      record.stale = true;
    }
    block.busy_until.clear();
    for (const StreamId stream : std::exchange(block.other_streams, {})) {
      block.busy_until.push_back(Launch("a free", stream).moment);
    }
    freed_.push_back(data);
  }

  // The device is as slow as it may be: a recorded stream is done only once the host knows it.
  void reclaim() {
    const Clock host = clock_of_host();
    std::erase_if(freed_, [&](std::byte* data) {
      const Block& block = blocks_.at(data);
      const bool idle =
          std::ranges::all_of(block.busy_until, [&](Moment end) { return host.covers(end); });
      if (idle) {
        // In front of its equals: reusing the latest block is likeliest to expose a race.
        const std::pair key(block.stream, block.capacity);
        cache_.emplace_hint(cache_.lower_bound(key), key, data);
        stats_.active_bytes[0].decrease(block.capacity);
      }
      return idle;
    });
  }

  std::byte* cached_block(size_t size, StreamId stream) {
    const auto fit = cache_.lower_bound({stream, size});
    if (fit != cache_.end() && fit->first <= std::pair(stream, 2 * size)) {
      stats_.active_bytes[0].increase(fit->first.second);
      return cache_.extract(fit).mapped();
    }
    return nullptr;
  }

  std::byte* new_block(size_t size, StreamId stream) {
    TORCH_CHECK_WITH(OutOfMemoryError, size <= kCapacity - used_, "sim: out of memory");
    std::byte* const data = device_base + std::exchange(used_, used_ + size);
    std::memset(twin_of(data), 0xFF, size);  // NaN, so that nobody relies on zeros.
    blocks_[data] = {size, stream};
    stats_.active_bytes[0].increase(size);
    stats_.reserved_bytes[0].increase(size);
    return data;
  }

  Block& block_under(const Launch& launch, const Footprint& bytes) {
    auto found = blocks_.upper_bound(bytes.begin());
    if (found != blocks_.begin()) {
      --found;
      if (bytes.end() <= found->first + rounded(found->second.requested)) {
        return found->second;
      }
    }
    violation(c10::str("illegal address: ", launch.name,
                       " touches memory that is freed, out of bounds or not the device's."));
  }

  void count(size_t size, void (Stat::*change)(size_t)) {
    (stats_.allocation[0].*change)(1);
    (stats_.allocated_bytes[0].*change)(rounded(size));
    (stats_.requested_bytes[0].*change)(size);
  }

  void reset(void (Stat::*change)()) {
    const std::lock_guard lock(mutex_);
    for (auto* stat : {&stats_.allocation, &stats_.allocated_bytes, &stats_.requested_bytes,
                       &stats_.active_bytes, &stats_.reserved_bytes}) {
      (stat->front().*change)();
    }
  }

  std::mutex mutex_;
  std::map<std::byte*, Block> blocks_;
  std::vector<std::byte*> freed_;
  std::multimap<std::pair<StreamId, size_t>, std::byte*> cache_;
  size_t used_ = 0;
  std::atomic<size_t> size_ = kCapacity;
  c10::CachingDeviceAllocator::DeviceStats stats_;
};

}  // namespace

c10::DeviceAllocator& device_allocator() {
  static auto* const instance = new CachingAllocator;
  return *instance;
}

void set_device_size(int64_t bytes) {
  static_cast<CachingAllocator&>(device_allocator()).set_size(bytes > 0 ? bytes : kCapacity);
}

std::byte* twin_of(const void* device_pointer) {
  const auto* pointer = static_cast<const std::byte*>(device_pointer);
  return pointer == nullptr ? nullptr : twin_base + (pointer - device_base);
}

std::byte* reserve_addresses(size_t size) {
  static std::atomic<size_t> used = 0;
  const size_t offset = used.fetch_add(size);
  TORCH_CHECK(offset + size <= kArenaAddresses, "sim: out of addresses");
  return device_base + kCapacity + offset;
}

void check_access(const Launch& launch, const Access& access) {
  if (access.bytes.empty()) {
    return;
  }
  if (const size_t offset = access.bytes.begin() - device_base;
      offset - kCapacity < kArenaAddresses) {
    check_arena_access(launch, access);
  } else {
    static_cast<CachingAllocator&>(device_allocator()).check(launch, access);
  }
}

void touch(const Launch& launch, const Access& access) {
  check_access(launch, access);
  wait_for_jobs_touching(access);
}

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr data = device_allocator().allocate(size);
  if (size > 0 && storage.data() != nullptr) {
    device_allocator().copy_data(data.get(), storage.data(), std::min(size, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

}  // namespace sim

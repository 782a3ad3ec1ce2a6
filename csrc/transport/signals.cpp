#include "csrc/transport/signals.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "csrc/control/agreement.h"

namespace lazyshard {
namespace {

constexpr int64_t kLine = 128;  // Words with different writers are this far apart.

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

bool has_come_to(uint32_t word, uint32_t count) { return static_cast<int32_t>(word - count) >= 0; }

}  // namespace

// *reached* follows, on a line of its own.
struct Signals::Counter {
  Word promised;
  std::array<std::atomic<int64_t>, 8> positions;  // Of the last posts. No rank is further ahead.
};

int64_t Signals::stride_for(PeerDriver* driver) {
  static_assert(sizeof(Counter) <= kLine);
  return kLine + (driver != nullptr ? round_up(driver->signal_bytes(), kLine) : 0);
}

std::shared_ptr<Signals> Signals::open(Channel& channel, c10::Device device, PeerDriver* driver,
                                       std::string& error) {
  const int64_t size = kLine + stride_for(driver) * channel.size() * int64_t{kKinds};
  SharedMemory memory = share_memory(channel, round_up(size, sysconf(_SC_PAGESIZE)));
  if (error = memory.error; !error.empty()) {
    return nullptr;
  }
  auto signals = std::make_shared<Signals>(channel, device, driver, std::move(memory));
  if (driver != nullptr) {
    error = first_error(channel, "pin shared memory", [&] {
      signals->on_device_ = driver->pin(device, span_of(signals->memory_.writable));
    });
    channel.watchdog().watch(signals);
  }
  return error.empty() ? signals : nullptr;
}

Signals::Signals(Channel& channel, c10::Device device, PeerDriver* driver, SharedMemory memory)
    : channel_(channel),
      device_(device),
      driver_(driver),
      stride_(stride_for(driver)),
      memory_(std::move(memory)) {}

Signals::~Signals() {
  try {
    if (on_device_ != nullptr) {
      release();
      c10::impl::VirtualGuardImpl(device_.type()).synchronizeDevice(device_.index());
      driver_->unpin(device_, span_of(memory_.writable));
    }
  } catch (const std::exception&) {  // The device has failed, or its driver has shut down.
  }
}

int64_t Signals::offset_of(int rank, int kind) const {
  return kLine + stride_ * (int64_t{rank} * kKinds + kind);
}

Signals::Counter& Signals::counter(int rank, int kind) const {
  return *reinterpret_cast<Counter*>(span_of(memory_.writable).data + offset_of(rank, kind));
}

Signals::Word& Signals::reached(int rank, int kind) const {
  return *reinterpret_cast<Word*>(span_of(memory_.writable).data + offset_of(rank, kind) + kLine);
}

Signals::Word& Signals::released() const {
  return *reinterpret_cast<Word*>(span_of(memory_.writable).data);
}

void Signals::post(Kind kind, int64_t position) {
  const uint32_t count = counts_[kind] + 1;
  if (driver_ != nullptr) {
    driver_->post(device_, on_device_ + offset_of(channel_.rank(), kind) + kLine, count);
  }
  Counter& mine = counter(channel_.rank(), kind);
  mine.positions[count % mine.positions.size()] = position;
  mine.promised = counts_[kind] = count;
  if (kind == kFilled) {  // A fence's vote says when the others are there.
    futex(mine.promised, FUTEX_WAKE, INT_MAX, nullptr);
  }
}

// It sleeps in the kernel: there may be more ranks than cores.
int Signals::find_laggard(Kind kind, uint32_t count, int64_t position, bool sleeps) const {
  constexpr timespec kTimeout{0, std::chrono::nanoseconds(kTick).count()};
  for (int rank = 0; rank < channel_.size(); ++rank) {
    Counter& theirs = counter(rank, kind);
    const auto has_promised = [&] {
      return has_come_to(theirs.promised, count) &&
             theirs.positions[count % theirs.positions.size()] <= position;
    };
    if (const uint32_t seen = theirs.promised; sleeps && !has_promised()) {
      futex(theirs.promised, FUTEX_WAIT, seen, &kTimeout);
    }
    if (!has_promised()) {
      return rank;
    }
  }
  return -1;
}

void Signals::await(Kind kind, uint32_t count) const {
  for (int rank = 0; driver_ != nullptr && rank < channel_.size(); ++rank) {
    TORCH_INTERNAL_ASSERT(has_come_to(counter(rank, kind).promised, count));
    driver_->await(device_, on_device_ + offset_of(rank, kind) + kLine, count);
  }
}

bool Signals::are_reached() const {
  for (int rank = 0; driver_ != nullptr && rank < channel_.size(); ++rank) {
    for (int kind = 0; kind < kKinds; ++kind) {
      if (!has_come_to(reached(rank, kind), counter(rank, kind).promised)) {
        return false;
      }
    }
  }
  return true;
}

void Signals::release() {
  released() = 1;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    for (int kind = 0; kind < kKinds; ++kind) {
      reached(rank, kind) = counter(rank, kind).promised.load();
    }
  }
}

bool Signals::were_released() const { return released() != 0; }

// A release is repeated, since a rank's stream may yet write a lower count and then die.
void Signals::patrol() {
  if (channel_.watchdog().is_stopped()) {
    return release();
  }
  const auto now = std::chrono::steady_clock::now();
  bool is_stuck = false;
  std::unique_lock lock(patrolling_);
  for (int kind = 0; kind < kKinds; ++kind) {
    const uint32_t word = reached(channel_.rank(), kind);
    if (word != sightings_[kind].reached || word == counter(channel_.rank(), kind).promised) {
      sightings_[kind] = {word, now};
    }
    is_stuck =
        is_stuck || now - sightings_[kind].since > channel_.timeout() + std::chrono::seconds(1);
  }
  lock.unlock();
  if (is_stuck) {
    channel_.watchdog().report(
        c10::str("the device of rank ", channel_.global_rank(), " has made no progress for ",
                 std::chrono::duration<double>(channel_.timeout()).count(),
                 " s on work that the other ranks wait for. Look for a collective that some rank "
                 "has left out. If it is only slow, pass a longer timeout to shard()."));
  }
}

}  // namespace lazyshard

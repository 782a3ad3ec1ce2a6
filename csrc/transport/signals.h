#pragma once

#include "csrc/device/peer_driver.h"
#include "csrc/transport/shared_memory.h"

namespace lazyshard {

// Counters in memory that the ranks of one host share. Each rank has its own of each kind, and all
// ranks post each kind equally often.
//
// A counter has two words. A post enqueues a write to *reached*, and then stores *promised* from
// the host. A stream may wait only for what is promised, so it never waits for something that a
// host has yet to do. On the CPU a promise is kept at once, and there is no second word.
class Signals final : public StreamWaits {
 public:
  enum Kind : uint8_t { kWritten, kPulled, kFilled, kKinds };

  // Collective. Null if the ranks cannot share them, with the reason in `error`. The CPU needs no
  // `driver`.
  static std::shared_ptr<Signals> open(Channel& channel, c10::Device device, PeerDriver* driver,
                                       std::string& error);
  Signals(Channel& channel, c10::Device device, PeerDriver* driver, SharedMemory memory);
  ~Signals() override;

  // How often this rank has posted.
  uint32_t count(Kind kind) const { return counts_[kind]; }
  // On the current stream. `position` is this rank's among the program's own collectives.
  void post(Kind kind, int64_t position = 0);
  // The first rank that has yet to promise `count`, or -1. With `sleeps`, it gives that rank a
  // tick. One that was beyond `position` counts too: its stream may be behind a collective that
  // this rank has yet to launch.
  int find_laggard(Kind kind, uint32_t count, int64_t position, bool sleeps) const;
  // Makes the current stream wait for every rank's post.
  void await(Kind kind, uint32_t count) const;
  // Whether every stream has kept every promise.
  bool are_reached() const;

  // Lets the streams of all ranks go on, for good.
  void release();
  void patrol() override;
  bool were_released() const override;

 private:
  struct Counter;
  using Word = std::atomic<uint32_t>;

  static int64_t stride_for(PeerDriver* driver);
  int64_t offset_of(int rank, int kind) const;
  Counter& counter(int rank, int kind) const;
  Word& reached(int rank, int kind) const;
  Word& released() const;

  Channel& channel_;
  const c10::Device device_;
  PeerDriver* const driver_;
  const int64_t stride_;
  const SharedMemory memory_;
  std::byte* on_device_ = nullptr;
  std::array<uint32_t, kKinds> counts_{};

  // This rank's own words as the last patrol saw them, and since when they have been behind.
  struct Sighting {
    uint32_t reached = 0;
    std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
  };
  std::mutex patrolling_;
  std::array<Sighting, kKinds> sightings_;
};

}  // namespace lazyshard

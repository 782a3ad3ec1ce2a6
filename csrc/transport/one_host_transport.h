#pragma once

#include <deque>

#include "csrc/control/offers.h"
#include "csrc/transport/signals.h"
#include "csrc/transport/transport.h"

// Note [Reading in place]
// On one host a rank reads its peers' homes itself, and the owners do nothing. Homes change only in
// a collective scope or at a fence, and every rank's store knows which have, so no version is
// shared. On the CPU the fences alone keep readers and writers apart. On a device the host runs
// ahead of its streams, so these wait for each other through Signals:
//
//   pulled   Posted before each fence, behind this rank's reads. After the fence, every stream that
//            writes waits for all of them.
//   written  Posted behind the writes and the homes' casts: before the fence that ends a scope, or
//            else between a fence that changes a home and a second meeting. Reads wait for all.
//   filled   Posted behind each slot that a rank fills in its ring, which its peers then collect.
//
// A rank fills slot k once it has collected k - 2. By then every peer has filled k - 2, and has
// therefore collected k - 4. So a ring of four needs no other sign that a slot is free.

namespace lazyshard {

// That protocol. shm/ is its case for the CPU, and peer/ for a device.
class OneHostTransport : public Transport {
 public:
  void end_reads() final;
  void await_readers() final;
  void note_writer() final { writers_.note(device_); }
  void join_writers() final { writers_.overtake(device_); }
  void publish() final { signals_->post(Signals::kWritten); }
  void drain() final;

 protected:
  static constexpr uint32_t kSlots = 2 * kReductionsInFlight;

  OneHostTransport(std::string_view name, Channel& channel, Offers& offers, c10::Device device,
                   std::shared_ptr<Signals> signals);

  // Collective. `fill` writes this rank's slot, on the current stream. `collect` reads every
  // rank's, on a side stream, and what it returns completes the round, if anything has to.
  using Collect = std::function<TransferPtr(uint32_t slot)>;
  TransferPtr pass_around(c10::function_ref<void(uint32_t slot)> fill, Collect collect);
  uint32_t count_rounds() const { return signals_->count(Signals::kFilled); }

  // Call it on the stream of the reads, before each.
  void await_writers();

  Channel& channel_;
  Offers& offers_;
  const c10::Device device_;
  const int rank_;
  const int ranks_;

 private:
  struct Round {
    uint32_t number;
    Collect collect;
    TransferPtr rest{};
  };
  class RoundTransfer;

  int collect_through(uint32_t number, bool insists, bool sleeps);

  const std::shared_ptr<Signals> signals_;
  std::deque<std::shared_ptr<Round>> uncollected_;
  std::array<StreamPoint, kReductionsInFlight> collected_;
  StreamPoint filled_;
  StreamUses writers_;
  uint32_t awaited_writes_ = 0;
};

}  // namespace lazyshard

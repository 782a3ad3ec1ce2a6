#pragma once

#include "csrc/transport/transport.h"

// Note [Planned gathers]
// At a fence the ranks agree on a plan: the gathers that they all made last time, as numbered
// slots. Following it takes collectives and no requests. Every other read is one-sided.
//
// A slot carries the data as of that fence, and needs every rank. A rank that has left the plan, or
// never started, joins from its service thread when a stalled peer nudges it, and at the next fence
// for any slot that is still open. So leaving the plan costs time, never correctness.

namespace lazyshard {

// What the transports share whose planned gathers need every rank to take part.
class SlotTransport : public Transport {
 public:
  TransferPtr gather(int slot, const at::Tensor& out) final;
  int progress() final;
  void drain(int furthest) final;
  void begin_epoch(int64_t epoch, std::span<const GatherLayout* const> plan) final;

 protected:
  struct Pace {
    int join_ahead;          // How many slots a rank joins, counting the one that is wanted.
    int ticks_before_nudge;  // For an epoch's first.
  };

  // `id` is the same on every rank, and tells this transport's nudges from another's.
  SlotTransport(Traits traits, Pace pace, Channel& channel, int id);

  // These run with `mutex_` held.
  // Starts the gather of `slot` into `out`.
  virtual TransferPtr claim(int slot, const at::Tensor& out) = 0;
  // Gives the peers this rank's part of `slot`, which it has not claimed.
  virtual TransferPtr join(int slot) = 0;
  virtual void on_new_plan() {}

  // Ends a slot that this rank has joined and not taken. No other thread uses the plan by then.
  virtual TransferPtr discard(int slot) = 0;

  void join_before(int64_t end);
  void await_all(const std::vector<TransferPtr>& transfers);
  // A buffer for a unit that nobody will read.
  const at::Tensor& waste_for(const GatherLayout& unit);

  Channel& channel_;
  std::mutex mutex_;
  std::vector<const GatherLayout*> plan_;
  std::vector<bool> taken_;  // This rank has received the slot, or is receiving it.
  int joined_ = 0;
  std::vector<TransferPtr> joins_;

 private:
  class Nudging;

  void nudge(int slot);
  void handle_nudge(const Message& nudge);

  const Pace pace_;
  const int id_;
  int64_t epoch_ = -1;
  std::atomic<int> nudged_through_ = -1;
  std::pair<int64_t, int64_t> early_nudge_{-1, 0};  // The epoch and the slot.
  at::Tensor waste_;
};

}  // namespace lazyshard

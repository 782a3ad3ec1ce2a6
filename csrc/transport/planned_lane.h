#pragma once

#include "csrc/transport/channel.h"
#include "csrc/transport/collectives.h"

// Note [The two lanes]
// At a fence the ranks agree on a plan: the gathers that they all made last time, as numbered
// slots. Following it takes collectives and no requests. Every other read goes on the unplanned
// lane.
//
// A slot carries the data as of that fence, and needs every rank. A rank that has left the plan, or
// never started, joins from its service thread when a stalled peer nudges it, and at the next fence
// for any slot that is still open. So leaving the plan costs time, never correctness.

namespace lazyshard {

class PlannedLane {
 public:
  struct Slot {
    const Parcel* parcel;
    Collectives* collectives;
  };

  explicit PlannedLane(Channel& channel) : channel_(channel) {}

  // What the slots send is ready once the current stream has come this far.
  void start(int64_t epoch, std::vector<Slot> slots);

  // Starts the gather of `slot` into `buffer`. Null if this rank has had to pass that slot already.
  TransferPtr claim(int slot, const at::Tensor& buffer);
  void await(Transfer& transfer, int slot);

  // How many slots this rank has joined. finish() takes the most that any rank has.
  int64_t reach();
  void finish(int64_t reach);
  // Around a pause, in which shards are written while the plan goes on: ends the collectives that
  // are reading them, and orders later ones after the writes.
  void pause(int64_t reach);
  void resume();

  void handle_nudge(const Message& nudge);

 private:
  void join_before(int64_t end);
  void join_through(int64_t slot);
  TransferPtr discard(int slot);
  void nudge(int slot);
  void mark_ready();

  Channel& channel_;
  std::mutex mutex_;
  int64_t epoch_ = -1;
  std::vector<Slot> slots_;
  std::vector<bool> taken_;
  int joined_ = 0;
  std::atomic<int> nudged_through_ = -1;
  std::vector<TransferPtr> offers_;
  std::vector<TransferPtr> discarded_;
  std::unordered_map<c10::Device, StreamPoint> ready_;
  at::Tensor waste_;
  Message early_nudge_;
};

}  // namespace lazyshard

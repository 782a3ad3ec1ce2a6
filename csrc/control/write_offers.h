#pragma once

#include <condition_variable>

#include "csrc/control/offer_tree.h"

namespace lazyshard {

// Finds out whether every rank of a mesh is about to make the same write. See Note [Private
// tensors]. Safe to use from any thread, with one write at a time.
//
// An offer is committed on all ranks or on none, and its subject alone decides that. Where the
// ranks stand only says when to stop waiting: a rank objects if it is at a barrier, has gone
// further, or waits for another write at the same place. So a rank that is behind catches up.
class WriteOffers {
 public:
  WriteOffers(Channel& row, Channel& column);

  // After `patience` has ended once, it waits no more until the others show signs of life.
  bool agree(uint64_t subject, std::chrono::milliseconds patience);
  // For a backward whose loss reaches no model. Whether the others are making a collective one, or
  // one like this; not if they have made theirs alone, or have gone elsewhere.
  bool joins_backward();

  // This rank has made a write that it did not offer,
  void pass_over();
  // or a backward of a model that is not sharded,
  void count_lone_backward();
  // or has started one of the program's own collectives, among all the ranks.
  void count_collective();
  void reach_barrier(bool opens_backward);
  void pass_barrier();

 private:
  using Clock = std::chrono::steady_clock;
  enum class State : uint8_t { kIdle, kOpen, kWithdrawing, kCommitted, kDeclined };

  static constexpr uint64_t kIdleBackward = 0;

  // These need the lock.
  void decide(uint64_t subject, std::chrono::milliseconds patience,
              std::unique_lock<std::mutex>& lock);
  void update();
  void apply(const OfferTree::Event& event);
  void judge_stalls();

  Channel& row_;
  std::mutex mutex_;
  std::condition_variable changed_;
  OfferTree tree_;

  State state_ = State::kIdle;
  uint64_t subject_ = 0;
  Clock::time_point deadline_;
  bool is_stalled_ = false;
  OfferTree::Objection objection_{};

  // Where this rank stands. Each count starts anew when one before it moves.
  int64_t barriers_ = 0;
  int64_t collectives_ = 0;
  int64_t commits_ = 0;
  int64_t declines_ = 0;
  int64_t lone_backwards_ = 0;  // Since the last collective.
  bool at_barrier_ = false;
  bool at_backward_ = false;
  bool others_are_silent_ = false;
};

}  // namespace lazyshard

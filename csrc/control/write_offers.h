#pragma once

#include <condition_variable>

#include "csrc/control/offer_tree.h"
#include "csrc/util/hash.h"

namespace lazyshard {

constexpr std::string_view kBackward = "backward()";  // The topic of its first fence.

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
  // An offer of a barrier's topic, by its hash, is also taken if the others are at that barrier.
  bool agree(uint64_t subject, std::optional<std::chrono::milliseconds> patience);
  // For a backward whose loss reaches no model. Whether the others are making a collective one, or
  // one like this; not if they have made theirs alone, or have gone elsewhere.
  bool joins_backward();

  // This rank has made a write that it did not offer,
  void pass_over();
  // or a backward of a model that is not sharded,
  void count_lone_backward();
  // or has started one of the program's own collectives, among all the ranks,
  void count_collective();
  // or a send or a receive, in which it may be waiting for any of them.
  void note_point_to_point();
  void reach_barrier(std::string_view topic);
  void pass_barrier();

 private:
  using Clock = std::chrono::steady_clock;
  enum class State : uint8_t { kIdle, kOpen, kWithdrawing, kCommitted, kDeclined };

  static constexpr uint64_t kIdleBackward = hash_text(kBackward);

  // These need the lock.
  bool decide(uint64_t subject, std::chrono::milliseconds patience,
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
  bool has_exchanged_ = false;  // Likewise.
  std::optional<uint64_t> barrier_;
  bool others_are_silent_ = false;
};

}  // namespace lazyshard

#pragma once

#include "csrc/control/launcher.h"
#include "csrc/control/offer_tree.h"

// Note [Offers]
// A collective that some rank never joins would spin on a GPU, and any rank may leave the others to
// read alone. So none is launched until every rank has committed to it on the host. A rank prepares
// its buffers and offers it, by a subject that hashes the tensors, versions and dtypes. Once all
// have offered it, every rank launches it, in the order of the commits and from one thread.
//
// NCCL also needs one order across communicators. So an offer holds only at this rank's position
// among the program's own collectives on a device. Before each of those, open offers are launched
// or withdrawn, and they are made again when the engine is next used. To a context, another
// context's collectives are the program's.
//
// A gather can be declined, and then the caller asks the owners. That happens when a rank waits for
// it and another, which has not offered it, waits for a different one, is at a barrier or is ahead
// of it in the program; or when the waiter's patience ends. Other offers are never declined. One
// that is insisted on, as at the end of a backward, also holds at any later position.
//
// A gather in host memory can also ride on a fence. It then sends no offer: the fence's vote shows
// whether all ranks have the same riders, and so commits or declines them.

namespace lazyshard {

// A gather that this rank would like to make with the others.
struct Proposal {
  uint64_t subject;
  // Of two that ranks wait for, the lighter is declined: the one that is less likely to be every
  // rank's, or that comes earlier, so that its rank catches up.
  int64_t weight = 0;
};

// This rank's offers to one mesh. Safe to use from any thread.
class Offers {
 public:
  // Starts the collective. What it returns, if anything, completes it.
  using Launch = std::function<TransferPtr()>;

  Offers(Channel& row, Channel& column);

  // With a `device`, the launcher thread runs `launch`. Without one, whichever thread learns of the
  // commit does, so it must not block.
  //
  // A gather along the row. Null if it is declined at once. If it is declined, then or later,
  // `undo` runs in the place of `launch`, and must not block.
  TransferPtr propose(
      Proposal proposal, std::chrono::milliseconds patience, std::optional<c10::Device> device,
      Launch launch, std::function<void()> undo = [] {});
  // The gathers that `propose_some` proposes become riders. Returns a hash of them for the vote.
  uint64_t take_riders(c10::function_ref<void()> propose_some);
  // Not after a vote that has failed: a peer may have passed it, so the receives must stay.
  void decide_riders(bool are_alike);
  // A collective that all ranks make in the same order.
  TransferPtr require(Among among, c10::Device device, Launch launch);

  // Around the call of one of the program's own collectives on a device.
  // One that `is_of_all` the ranks makes up for any before it that only some have made.
  void suspend(bool is_of_all);
  void end_suspension();
  // Before the engine itself uses a communicator of the program's.
  static void quiet_all();
  // Makes the suspended offers again. All ranks must call it at the same points of the program.
  void resume() {
    if (uses_device_ && !has_turn_) {
      take_turn();
    }
  }
  int64_t position() const { return position_; }

  // This rank has come to something that all do in the same order: a write, or a collective of the
  // engine's or the program's.
  void count_progress(bool is_of_all = false);
  void reach_barrier();
  void pass_barrier();
  // While it waits for the others to make a write. A gather loses less by being declined.
  void set_at_write(bool at_write);
  void begin_epoch(int64_t epoch);

  // After the communicators have ended.
  void close();

 private:
  struct Offer;
  class Waiting;
  // The launcher's jobs share these, and may outlive the rest.
  struct Monitor {
    std::mutex mutex;
    std::condition_variable changed;
    int launching = 0;
  };
  using Objection = OfferTree::Objection;

  TransferPtr make(const std::shared_ptr<Offer>& offer);
  void take_turn();
  void give_up_turn(bool is_of_all = false);

  // These need the lock.
  void update();
  void apply(const OfferTree::Event& event);
  void launch(const std::shared_ptr<Offer>& offer);
  void restate(Offer& offer);
  void judge_stalls();

  Channel& row_;
  const std::shared_ptr<Monitor> monitor_ = std::make_shared<Monitor>();
  OfferTree tree_;
  Launcher launcher_;
  std::map<uint64_t, std::shared_ptr<Offer>> open_;
  std::vector<std::shared_ptr<Offer>> riders_;
  bool takes_riders_ = false;
  std::array<int64_t, 2> required_{};  // How many there have been, by Among.

  std::atomic<bool> uses_device_ = false;
  std::atomic<bool> has_turn_ = false;
  std::atomic<int64_t> position_ = 0;
  int suspensions_ = 0;

  int64_t barriers_ = 0;
  int64_t progress_ = 0;  // Since the last barrier.
  bool at_barrier_ = false;
  bool at_write_ = false;
  // Why the last gather was refused, until there is cause to think that the ranks will meet again.
  std::optional<Objection> apart_;
};

}  // namespace lazyshard

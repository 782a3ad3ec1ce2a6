#pragma once

#include <list>

#include "csrc/control/collective_order.h"
#include "csrc/control/fault.h"
#include "csrc/control/teardown.h"
#include "csrc/control/transfer.h"

namespace lazyshard {

class Channel;

// Waits that streams make for other ranks, where the host does not see them.
class StreamWaits {
 public:
  virtual ~StreamWaits() = default;

  // Called once a second, and when the job stops. Then it must let every stream go on.
  virtual void patrol() = 0;
  // Whether any rank has done that.
  virtual bool were_released() const = 0;
};

// The job's health, as this rank knows it. Every wait for another rank goes through here. Once any
// rank fails, every wait on every rank throws the same error. Safe to use from any thread.
class Watchdog {
 public:
  Watchdog(int global_rank, CollectiveOrder& order, Teardown& teardown)
      : global_rank_(global_rank), order_(order), teardown_(teardown) {}

  // Call it for each of the mesh's channels before any is started.
  void watch(Channel& channel) { channels_.push_back(&channel); }
  void watch(const std::shared_ptr<StreamWaits>& waits);

  Fault fault() const { return fault_; }
  bool failed() const { return fault_ != Fault::kNone; }
  // True once the ranks no longer answer even reads.
  bool is_stopped() const { return fault_ > kReadable; }
  // Throws on a fault that is worse than `tolerated`.
  void check(Fault tolerated = Fault::kNone);

  // The same, for a host that has just seen what the device gathered. After a failure that may be
  // stale, and another rank may have let the streams go on before this one has heard why.
  void confirm(Fault tolerated);

  // Whether a collective was running when the job stopped, and so may have left anything.
  bool has_cut_collective() const { return teardown_.was_busy(); }

  // Marks the job as broken, here and on every other rank. The first reason stands.
  void report(const std::string& reason, Fault fault = Fault::kLoss) noexcept;
  [[noreturn]] void fail(const std::string& reason, Fault fault = Fault::kLoss);
  [[noreturn]] void fail_for_loss_of(int global_rank);

  // Runs a step that the peers count on. If it throws, they are told, rather than left waiting.
  template <typename Step>
  auto or_fail(std::string_view doing, Step step) {
    try {
      return step();
    } catch (const std::exception& error) {
      if (const std::string_view text = error.what(); !failed()) {
        report(c10::str("rank ", global_rank_, " failed during ", doing, ": ",
                        text.substr(0, text.find('\n'))));
      }
      throw;
    }
  }
  // Runs `step`, but a backend's error over a lost rank becomes one that names it.
  template <typename Step>
  auto naming_losses(Step step, Fault tolerated = Fault::kNone) {
    try {
      return step();
    } catch (const std::exception&) {
      look_for_losses(tolerated);
      throw;
    }
  }
  // Transfer::poll, in that way.
  bool poll(Transfer& transfer, Fault tolerated = Fault::kNone);
  // Waits until `transfer` completes, the job fails, the timeout passes or the user interrupts.
  // `doing` completes the sentence "rank 0 is waiting ...".
  void await(Channel& channel, Transfer& transfer, std::string_view doing, Fault tolerated);
  // What this rank last did together with the others, for the report of a timeout.
  void set_position(std::string_view position, int64_t epoch);

  // The peers may go from now on, so this rank stops checking that they are there. Its waits no
  // longer time out while they all answer: one may have hours of work left.
  void expect_departures() { leaving_ = true; }
  // In a job that is broken but readable: waits until every rank of `channel` has called this.
  void serve_until_all_leave(Channel& channel);
  // This rank is closing its channels. Whatever it tries later raises, and the peers are not told.
  void leave();

  // The link's thread calls these.
  void handle(Channel& channel, int source, const Message& message);
  void send_heartbeat(Channel& channel);

 private:
  struct Wait {
    std::string_view doing;
    std::atomic<int> awaited = -1;  // A global rank.
  };

  std::vector<std::shared_ptr<StreamWaits>> stream_waits();
  void patrol();
  bool record(const std::string& reason, Fault fault);
  void spread(const std::string& reason, Fault fault, const Channel* heard_on);
  void ping(Channel& channel, int peer, const Message& message = {});
  void look_for_losses(Fault tolerated);
  void check_for_interrupt();
  void check_for_deadlock(int sender, const Message& heartbeat);
  std::string status();
  bool collect_statuses(Channel& channel);
  std::string describe_timeout(const Channel& channel);

  const int global_rank_;
  CollectiveOrder& order_;
  Teardown& teardown_;
  std::vector<Channel*> channels_;
  std::atomic<Fault> fault_ = Fault::kNone;
  std::atomic<bool> leaving_ = false;

  std::mutex mutex_;
  std::string failure_;
  std::string stoppage_;   // Why reads have ended too.
  std::list<Wait> waits_;  // One for each thread that is waiting.
  std::vector<std::weak_ptr<StreamWaits>> stream_waits_;
  std::string position_ = "joining";
  int64_t epoch_ = 0;
  std::map<int, std::string> statuses_;  // By global rank.
  std::atomic<int> departures_ = 0;
};

}  // namespace lazyshard

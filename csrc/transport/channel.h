#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <thread>

#include "csrc/transport/collective_order.h"
#include "csrc/transport/fault.h"
#include "csrc/transport/gloo_backend.h"
#include "csrc/transport/message.h"
#include "csrc/transport/ticker.h"
#include "csrc/transport/transfer.h"

namespace lazyshard {

// Messages between two ranks under one tag arrive in order.
namespace tags {
constexpr int kControl = 0;
constexpr int kAgreement = 1;
constexpr int kSetup = 2;
constexpr int kReduce = 3;
constexpr int kReceipt = 4;
constexpr int kFirstSlot = 16;  // One tag for each slot of the plan.
constexpr int kFirstReply = 1 << 24;
constexpr int kReplies = 1 << 24;
}  // namespace tags

// The library's own CPU connection to the other ranks, with a thread that listens to them. It also
// holds the job's health: once any rank fails, every wait on every rank throws the same error.
class Channel {
 public:
  using Handler = std::function<void(int source, const Message&)>;

  // `backend` is null in a world of one. `job_ranks` are the ranks' numbers in the whole job.
  Channel(BackendPtr backend, std::vector<int> job_ranks, std::chrono::milliseconds timeout,
          CollectiveOrder& order);
  ~Channel();

  int rank() const { return rank_; }
  int size() const { return size_; }
  // The other ranks, starting from the next, so that they do not all address one at once.
  const std::vector<int>& peers() const { return peers_; }
  // What messages call a rank.
  int job_rank(int rank) const { return job_ranks_[rank]; }
  int job_rank() const { return job_rank(rank_); }
  // For collectives of gloo's own, which this channel's waits must time, not gloo.
  BackendPtr lend_backend();
  // How many messages other than tensor data this rank has sent.
  int64_t control_messages() const { return control_messages_; }
  BufferPool& pool() { return pool_; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  // Makes two channels of this rank fail together. Call it before either listens.
  void link(Channel& other);
  // Starts the service thread. `handler` must not wait for other ranks.
  void listen(Handler handler);
  // The peers may go from now on, so this rank stops checking that they are there. Its waits no
  // longer time out while they all answer: one may have hours of work left.
  void expect_departures() { leaving_ = true; }
  // In a job that is broken but readable: waits until every rank has called this.
  void serve_until_all_leave();
  // Stops the threads, after a moment for the last messages to leave.
  void close();

  void post(int peer, const Message& message);
  void post_to_all(const Message& message);
  // Drives a transfer that nobody will wait for to its end.
  void finish_later(TransferPtr transfer);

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
  // `doing` completes the sentence "rank 0 is waiting ...". `on_tick` is called while it lasts.
  void await(Transfer& transfer, std::string_view doing, const std::function<void()>& on_tick = {},
             Fault tolerated = Fault::kNone);

  // Marks the job as broken, here and on every other rank. The first reason stands.
  void report(const std::string& reason, Fault fault = Fault::kLoss) noexcept;
  [[noreturn]] void fail(const std::string& reason, Fault fault = Fault::kLoss);
  // Runs a step that the peers count on. If it throws, they are told, rather than left waiting.
  template <typename Step>
  auto or_fail(std::string_view doing, Step step) {
    try {
      return step();
    } catch (const std::exception& error) {
      if (const std::string_view text = error.what(); !failed()) {
        report(c10::str("rank ", job_rank(), " failed during ", doing, ": ",
                        text.substr(0, text.find('\n'))));
      }
      throw;
    }
  }
  Fault fault() const { return fault_; }
  bool failed() const { return fault_ != Fault::kNone; }
  // Throws on a fault that is worse than `tolerated`.
  void check(Fault tolerated = Fault::kNone);

  // What this rank last did together with the others, for reports.
  void set_position(std::string_view position, int64_t epoch);

 private:
  friend class Exchange;
  using Clock = std::chrono::steady_clock;

  void serve();
  void reap();
  void ping(int peer, const Message& message = {});
  void ping_all();
  void look_for_losses(Fault tolerated);
  void check_for_interrupt();
  void handle(int source, const Message& message);
  void check_for_deadlock(int source, const Message& heartbeat);
  void record_failure(const std::string& reason, Fault fault);
  bool is_stopped() const { return fault_ > kReadable; }
  [[noreturn]] void lost(int peer);
  std::string waiting();
  std::string standing();
  bool survey();
  std::string describe_timeout();

  BackendPtr backend_;
  const int rank_;
  const int size_;
  const std::vector<int> job_ranks_;
  std::vector<int> peers_;
  CollectiveOrder& order_;
  Channel* linked_ = nullptr;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<int64_t> control_messages_ = 0;
  BufferPool pool_;
  Handler handler_;
  bool lent_ = false;
  bool broken_ = false;  // It had failed before it was closed.

  std::mutex mutex_;
  std::condition_variable outbox_changed_;
  std::deque<TransferPtr> outbox_;
  c10::intrusive_ptr<c10d::Work> listening_;
  std::vector<c10::intrusive_ptr<c10d::Work>> abandoned_works_;
  std::vector<at::Tensor> abandoned_buffers_;
  std::map<int, std::string> standings_;
  std::string position_ = "joining";
  std::string_view waiting_;
  std::atomic<int> awaited_rank_ = -1;
  int64_t epoch_ = 0;
  std::string failure_;
  std::string stoppage_;  // Why reads have ended too.
  std::atomic<Fault> fault_ = Fault::kNone;
  std::atomic<int> departures_ = 0;
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> closing_ = false;

  std::unique_ptr<Ticker> ticker_;
  std::thread service_;
  std::thread reaper_;
};

}  // namespace lazyshard

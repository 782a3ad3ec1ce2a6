#pragma once

#include "csrc/control/link.h"
#include "csrc/control/message.h"
#include "csrc/control/watchdog.h"

namespace lazyshard {

// Sends between two ranks under one tag are received in order.
namespace tags {
constexpr int kAgreement = 1;
constexpr int kSetup = 2;
constexpr int kReduce = Connection::kPacedTag;
constexpr int kReceipt = 4;
constexpr int kWork = 5;
constexpr int kFirstAside = 1 << 23;
constexpr int kAsides = 1 << 23;
constexpr int kFirstReply = 1 << 24;
constexpr int kReplies = 1 << 24;
// Of an offered gather. Its commit tells each rank that the others' receives are posted.
constexpr Tag of_gather(uint64_t subject) { return -1 - static_cast<Tag>(subject >> 1U); }
}  // namespace tags

// The ranks along one dimension of the mesh, and the messages among them. The watchdog and the
// offers get theirs on the link's thread. The rest queue for the service thread, which may wait for
// a device.
class Channel {
 public:
  // It must not wait for another rank, or take the context's lock.
  using Handler = std::function<void(int source, const Message&)>;

  // `sockets` and `global_ranks` have an entry for each rank.
  Channel(std::vector<Descriptor> sockets, int rank, std::vector<int> global_ranks,
          std::chrono::milliseconds timeout, Watchdog& watchdog);
  ~Channel() { close(); }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(global_ranks_.size()); }
  // The other ranks, starting from the next, so that they do not all address one at once.
  const std::vector<int>& peers() const { return peers_; }
  // A rank's number in the whole job, which is what errors call it.
  int global_rank(int rank) const { return global_ranks_[rank]; }
  int global_rank() const { return global_rank(rank_); }

  Watchdog& watchdog() const { return watchdog_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  // How many messages other than tensor data this rank has sent.
  int64_t control_messages() const { return control_messages_; }

  // One for each type, before start().
  void subscribe(Message::Type type, Handler handler);
  void start();
  // Stops the threads, after a moment for the last messages to leave.
  void close();

  // Fails the job if the peer is gone.
  void post(int peer, const Message& message);
  // The same, but it does not throw.
  void post_to_all(const Message& message);

  // Runs what a message from `source` has asked for. An error fails the job, and is not thrown.
  void run_handler(int source, const std::function<void()>& handler);

  // Waits on the host until the device has come to `point`, if there is one.
  void await_on_host(StreamPoint point, std::string_view doing, Fault tolerated = Fault::kNone);
  // Watchdog::await, for a transfer among these ranks.
  void await(Transfer& transfer, std::string_view doing, Fault tolerated = Fault::kNone) {
    watchdog_.await(*this, transfer, doing, tolerated);
  }

 private:
  friend class Exchange;

  void deliver(int source, std::span<const std::byte> bytes);
  void serve();
  void run_handlers(int source, const Message& message);

  const int rank_;
  const std::vector<int> global_ranks_;
  std::vector<int> peers_;
  Watchdog& watchdog_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<int64_t> control_messages_ = 0;
  BufferPool pool_;
  std::map<Message::Type, Handler> handlers_;
  Link link_;

  std::mutex mutex_;
  std::condition_variable inbox_changed_;
  std::deque<std::pair<int, Message>> inbox_;
  bool closing_ = false;
  std::thread service_;
};

}  // namespace lazyshard

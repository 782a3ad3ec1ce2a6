#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>

#include "csrc/control/pieces.h"
#include "csrc/control/splicer.h"

// Note [Frames]
// A connection carries frames: a header, then a short payload unless the receiver has asked
// for more. So no peer can make this rank allocate much, or write where it has not offered to.
//
//   message   Goes to the link's listener.
//   data      Fills the oldest receive with its tag, and must have that receive's size. Short data
//             is sent at once, and kept until its receive is posted.
//   ready     A long receive has been posted. Long data waits for this, and then goes straight from
//             the sender's memory to the receiver's. Under a negative tag there is none: the sender
//             knows by other means that the receive is there.
//   lent      Data whose pages the receiver reads in place, which saves one of its two copies. That
//             is for the longest, within a host. Two more frames follow each:
//   returned  The receiver has read it, so the send is done and its memory may change.
//   intact    The sender had not given the memory up before that, so the receive is done.

namespace lazyshard {

using Tag = int64_t;

// One send or receive.
struct Operation {
  enum class State { kPending, kDone, kFailed };

  Pieces bytes;
  std::shared_ptr<void> owner;  // Keeps `bytes` alive while it is pending, even if nobody waits.
  std::atomic<State> state = State::kPending;
};
using OperationPtr = std::shared_ptr<Operation>;

// The socket to one peer, and its queues. No call blocks.
class Connection {
 public:
  static constexpr int64_t kMaxEagerBytes = 8192;
  // Under this tag no sender gets far ahead of its receiver, so short data may be longer: up to
  // where copying it once more costs as much as asking for it.
  static constexpr Tag kPacedTag = 3;
  static constexpr int64_t kMaxPacedBytes = int64_t{64} << 10U;

  // What a peer may have sent ahead of this rank's receives. The protocol stays far below it.
  static constexpr int64_t kMaxEarlyBytes = int64_t{256} << 20U;

  // From here on, lending saves more than its two extra frames cost.
  static constexpr int64_t kMinLentBytes = int64_t{1} << 20U;

  using OnMessage = std::function<void(std::span<const std::byte>)>;

  // The socket must not block.
  Connection(Descriptor socket, bool lends);

  // For any thread. On a closed connection an operation fails at once.
  void send(Tag tag, const OperationPtr& operation);
  void receive(Tag tag, const OperationPtr& operation);
  // Fails a receive for which nothing will be sent. Only under a negative tag does that leave no
  // trace.
  void cancel(const OperationPtr& receive);
  void send_message(const OperationPtr& operation);
  // Whether frames are waiting for room in the socket.
  bool has_backlog() const { return has_backlog_; }
  bool is_closed() const { return closed_; }

  // For the link's thread alone.
  int socket() const { return socket_.get(); }
  void read(const OnMessage& on_message);
  void write(Splicer& splicer);
  // Whether the peer has yet to read, or to be told of, something that was sent.
  bool is_sending();
  // Tells the peer that nothing more will come.
  void shut_down();
  // Fails all that is pending.
  void close();

 private:
  enum class Kind : int64_t { kMessage, kData, kReady, kLent, kReturned, kIntact };
  struct Header {
    Kind kind;
    Tag tag;
    int64_t size;
  };
  struct Frame {
    Header header;
    OperationPtr payload;  // If it has one.
    Pieces unsent{};       // What is to be copied,
    Pieces unlent{};       // and after that what is to be lent.
  };
  // Short and long data overtake one another, so they are matched apart.
  using Key = std::pair<Tag, bool>;
  template <typename T>
  using Queues = std::multimap<Key, T>;  // Equal keys stay in their order.

  static bool is_long(Tag tag, int64_t size) {
    return size > (tag == kPacedTag ? kMaxPacedBytes : kMaxEagerBytes);
  }
  static Key key_of(Tag tag, int64_t size) { return {tag, is_long(tag, size)}; }
  static bool needs_ready(Tag tag, int64_t size) { return tag >= 0 && is_long(tag, size); }
  void enqueue(Header header, OperationPtr payload);
  void enqueue_data(Tag tag, const OperationPtr& send);
  void flush(Splicer* splicer);
  bool fill();
  void expect_header();
  bool begin_frame();
  bool end_frame(const OnMessage& on_message);
  bool keep_early(int64_t size);

  const Descriptor socket_;
  const bool lends_;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> has_backlog_ = false;

  std::mutex mutex_;
  std::deque<Frame> outbox_;
  std::deque<OperationPtr> lent_;      // Sends that are yet to be returned.
  std::deque<OperationPtr> returned_;  // Receives that are yet to be called intact.
  Queues<OperationPtr> receives_;
  Queues<OperationPtr> waiting_sends_;
  Queues<int64_t> early_readies_;
  Queues<std::vector<std::byte>> early_data_;
  int64_t early_bytes_ = 0;

  // The frame that is arriving. Only the link's thread sees these.
  std::vector<std::byte> inbox_;  // Read ahead, so that a short frame takes one system call.
  std::span<const std::byte> unread_;
  bool drained_ = false;  // The socket has just given less than was asked for.
  Header header_{};
  bool has_header_ = false;
  Pieces unfilled_;  // Of the header, and then of the payload.
  OperationPtr long_receive_;
  std::vector<std::byte> short_payload_;
};

}  // namespace lazyshard

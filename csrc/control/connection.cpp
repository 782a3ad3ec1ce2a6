#include "csrc/control/connection.h"

namespace lazyshard {
namespace {

constexpr int64_t kReadAheadBytes = 4096;
constexpr int64_t kBytesPerEarlyFrame = 128;  // Its bookkeeping.

// The memory goes first, so that a waiter holds the last reference to it.
void end_operation(Operation& operation, Operation::State state) {
  operation.owner.reset();
  operation.state = state;
}

void end_oldest(std::deque<OperationPtr>& operations) {
  end_operation(*operations.front(), Operation::State::kDone);
  operations.pop_front();
}

template <typename Map>
std::optional<typename Map::mapped_type> take_oldest(Map& queues,
                                                     const typename Map::key_type& key) {
  const auto oldest = queues.lower_bound(key);
  if (oldest == queues.end() || oldest->first != key) {
    return std::nullopt;
  }
  return std::move(queues.extract(oldest).mapped());
}

bool deliver(std::span<const std::byte> data, Operation& receive) {
  const bool fits = std::ssize(data) == receive.bytes.size();
  if (fits) {
    receive.bytes.fill_from(data);
  }
  end_operation(receive, fits ? Operation::State::kDone : Operation::State::kFailed);
  return fits;
}

}  // namespace

Connection::Connection(Descriptor socket, bool lends) : socket_(std::move(socket)), lends_(lends) {
  expect_header();
}

void Connection::send(Tag tag, const OperationPtr& operation) {
  const int64_t size = operation->bytes.size();
  const std::lock_guard lock(mutex_);
  if (needs_ready(tag, size) && !closed_) {
    if (!take_oldest(early_readies_, key_of(tag, size))) {
      waiting_sends_.emplace(key_of(tag, size), operation);
      return;
    }
    early_bytes_ -= kBytesPerEarlyFrame;
  }
  enqueue_data(tag, operation);
}

void Connection::send_message(const OperationPtr& operation) {
  TORCH_INTERNAL_ASSERT(operation->bytes.size() <= kMaxEagerBytes);
  const std::lock_guard lock(mutex_);
  enqueue({Kind::kMessage, 0, operation->bytes.size()}, operation);
}

void Connection::receive(Tag tag, const OperationPtr& operation) {
  const int64_t size = operation->bytes.size();
  const std::lock_guard lock(mutex_);
  if (const auto data = take_oldest(early_data_, key_of(tag, size))) {
    early_bytes_ -= std::ssize(*data) + kBytesPerEarlyFrame;
    deliver(*data, *operation);
  } else if (closed_) {
    end_operation(*operation, Operation::State::kFailed);
  } else {
    receives_.emplace(key_of(tag, size), operation);
    if (needs_ready(tag, size)) {
      enqueue({Kind::kReady, tag, size}, nullptr);
    }
  }
}

void Connection::cancel(const OperationPtr& receive) {
  const std::lock_guard lock(mutex_);
  if (std::erase_if(receives_, [&](const auto& entry) { return entry.second == receive; }) > 0) {
    end_operation(*receive, Operation::State::kFailed);
  }
}

void Connection::enqueue_data(Tag tag, const OperationPtr& send) {
  const int64_t size = send->bytes.size();
  enqueue({lends_ && size >= kMinLentBytes ? Kind::kLent : Kind::kData, tag, size}, send);
}

void Connection::enqueue(Header header, OperationPtr payload) {
  if (!closed_) {
    Frame& frame = outbox_.emplace_back(Frame{header, std::move(payload)});
    if (frame.payload) {
      std::swap(header.kind == Kind::kLent ? frame.unlent : frame.unsent, frame.payload->bytes);
    }
    frame.unsent.prepend({reinterpret_cast<std::byte*>(&frame.header), sizeof(Header)});
    if (outbox_.size() == 1) {
      flush(nullptr);
    }
  } else if (payload) {
    end_operation(*payload, Operation::State::kFailed);
  }
}

void Connection::write(Splicer& splicer) {
  const std::lock_guard lock(mutex_);
  flush(&splicer);
}

bool Connection::is_sending() {
  const std::lock_guard lock(mutex_);
  return !outbox_.empty() || !lent_.empty();
}

// Without a splicer it stops at a frame that lends. An error is left for read() to find, after
// whatever the peer has sent before it.
void Connection::flush(Splicer* splicer) {
  while (!outbox_.empty()) {
    auto& [header, payload, unsent, unlent] = outbox_.front();
    if (header.kind == Kind::kLent && splicer == nullptr) {
      break;
    }
    const int flags = MSG_NOSIGNAL | MSG_DONTWAIT | (unlent.size() > 0 ? MSG_MORE : 0);
    unsent.pass_to([&](msghdr* message) { return sendmsg(socket(), message, flags); });
    while (unsent.size() == 0 &&
           unlent.pass_to([&](msghdr* message) { return splicer->send(socket(), *message); }) > 0) {
    }
    if (unsent.size() + unlent.size() > 0) {
      break;
    }
    if (header.kind == Kind::kLent) {
      lent_.push_back(std::move(payload));
    } else if (payload) {
      end_operation(*payload, Operation::State::kDone);
    }
    outbox_.pop_front();
  }
  has_backlog_ = !outbox_.empty();
}

void Connection::read(const OnMessage& on_message) {
  drained_ = false;
  while (!closed_ && fill()) {
    if (!std::exchange(has_header_, true)) {
      if (!begin_frame()) {
        return close();
      }
      continue;
    }
    // Other peers get their turn after each long frame.
    drained_ = drained_ || long_receive_;
    if (!end_frame(on_message)) {
      return close();
    }
    expect_header();
  }
}

void Connection::expect_header() {
  has_header_ = false;
  unfilled_ = Pieces({reinterpret_cast<std::byte*>(&header_), sizeof(header_)});
}

// True once nothing is unfilled. Closes the connection at its end.
bool Connection::fill() {
  for (unread_ = unfilled_.fill_from(unread_); unfilled_.size() > 0;
       unread_ = unfilled_.fill_from(unread_)) {
    if (drained_) {
      return false;
    }
    int64_t count = 0;
    if (unfilled_.size() >= kReadAheadBytes) {
      count = unfilled_.pass_to(
          [&](msghdr* message) { return recvmsg(socket(), message, MSG_DONTWAIT); });
      drained_ = unfilled_.size() > 0;
    } else {
      inbox_.resize(kReadAheadBytes);
      count = recv(socket(), inbox_.data(), kReadAheadBytes, MSG_DONTWAIT);
      unread_ = std::span(inbox_).first(std::max<int64_t>(count, 0));
      drained_ = count < kReadAheadBytes;
    }
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
      close();
      return false;
    }
  }
  return true;
}

// Decides where the payload goes. False if the header breaks the rules.
bool Connection::begin_frame() {
  const auto [kind, tag, size] = header_;
  short_payload_.clear();
  if (kind == Kind::kReady) {
    return needs_ready(tag, size);
  }
  if (kind == Kind::kReturned || kind == Kind::kIntact) {
    const std::lock_guard lock(mutex_);
    return !(kind == Kind::kReturned ? lent_ : returned_).empty();
  }
  if ((kind == Kind::kData || kind == Kind::kLent) && is_long(tag, size)) {
    const std::lock_guard lock(mutex_);
    long_receive_ = take_oldest(receives_, key_of(tag, size)).value_or(nullptr);
    unfilled_ = long_receive_ ? std::exchange(long_receive_->bytes, {}) : Pieces();
    return unfilled_.size() == size;
  }
  if ((kind != Kind::kData && kind != Kind::kMessage) || size < 0 || is_long(tag, size)) {
    return false;
  }
  short_payload_.resize(size);
  unfilled_ = Pieces({short_payload_.data(), size});
  return true;
}

bool Connection::end_frame(const OnMessage& on_message) {
  const auto [kind, tag, size] = header_;
  if (kind == Kind::kMessage) {
    on_message(short_payload_);
    return true;
  }
  if (long_receive_ && kind == Kind::kData) {
    end_operation(*std::exchange(long_receive_, nullptr), Operation::State::kDone);
    return true;
  }
  const std::lock_guard lock(mutex_);
  if (kind == Kind::kLent) {
    returned_.push_back(std::exchange(long_receive_, nullptr));
    enqueue({Kind::kReturned, 0, 0}, nullptr);
    return true;
  }
  if (kind == Kind::kReturned) {
    enqueue({Kind::kIntact, 0, 0}, nullptr);
    end_oldest(lent_);
    return true;
  }
  if (kind == Kind::kIntact) {
    end_oldest(returned_);
    return true;
  }
  if (kind == Kind::kReady) {
    if (const auto send = take_oldest(waiting_sends_, key_of(tag, size))) {
      enqueue_data(tag, *send);
      return true;
    }
    early_readies_.emplace(key_of(tag, size), size);
    return keep_early(0);
  }
  if (const auto receive = take_oldest(receives_, key_of(tag, size))) {
    return deliver(short_payload_, **receive);
  }
  early_data_.emplace(key_of(tag, size), short_payload_);
  return keep_early(size);
}

bool Connection::keep_early(int64_t size) {
  early_bytes_ += size + kBytesPerEarlyFrame;
  return early_bytes_ <= kMaxEarlyBytes;
}

void Connection::shut_down() { shutdown(socket(), SHUT_WR); }

void Connection::close() {
  std::vector<OperationPtr> pending{std::exchange(long_receive_, nullptr)};
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    has_backlog_ = false;
    shutdown(socket(), SHUT_RDWR);
    for (Frame& frame : std::exchange(outbox_, {})) {
      pending.push_back(std::move(frame.payload));
    }
    for (auto* waiting : {&lent_, &returned_}) {
      std::ranges::move(std::exchange(*waiting, {}), std::back_inserter(pending));
    }
    for (auto* queues : {&receives_, &waiting_sends_}) {
      for (auto& [key, operation] : std::exchange(*queues, {})) {
        pending.push_back(std::move(operation));
      }
    }
  }
  for (const OperationPtr& operation : pending) {
    if (operation) {
      end_operation(*operation, Operation::State::kFailed);
    }
  }
}

}  // namespace lazyshard

#include "csrc/transport/channel.h"

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/transport/exchange.h"

namespace lazyshard {
namespace {

constexpr std::chrono::milliseconds kFlushTime{200};
constexpr std::chrono::milliseconds kHeartbeat{1000};

}  // namespace

Channel::Channel(BackendPtr backend, std::vector<int> job_ranks, std::chrono::milliseconds timeout,
                 CollectiveOrder& order)
    : backend_(std::move(backend)),
      rank_(backend_ ? backend_->getRank() : 0),
      size_(backend_ ? backend_->getSize() : 1),
      job_ranks_(std::move(job_ranks)),
      order_(order),
      timeout_(timeout),
      ticker_(backend_ ? std::make_unique<Ticker>() : nullptr) {
  for (int step = 1; step < size_; ++step) {
    peers_.push_back((rank_ + step) % size_);
  }
}

Channel::~Channel() {
  close();
  if (lent_ && broken_) {
    // Its worker may be in a collective that will never end, and its destructor would wait for
    // that.
    static_cast<void>(backend_.release());
  }
  outbox_.clear();  // Unfinished transfers leave their buffers with the channel.
}

BackendPtr Channel::lend_backend() {
  lent_ = true;
  return backend_;
}

void Channel::link(Channel& other) {
  linked_ = &other;
  other.linked_ = this;
}

void Channel::listen(Handler handler) {
  handler_ = std::move(handler);
  if (size_ > 1) {
    service_ = std::thread([this] { serve(); });
    reaper_ = std::thread([this] { reap(); });
  }
}

void Channel::close() {
  if (!service_.joinable()) {
    return;
  }
  {
    std::unique_lock lock(mutex_);
    outbox_changed_.wait_for(lock, kFlushTime, [&] { return outbox_.empty(); });
    closing_ = true;
    if (listening_) {
      listening_->abort();
    }
  }
  outbox_changed_.notify_all();
  service_.join();
  reaper_.join();
  broken_ = failed();
  record_failure(c10::str("rank ", job_rank(), " has left the job."), Fault::kLoss);
}

void Channel::serve() {
  const NoDispatchGuard hidden;
  std::vector<at::Tensor> inbox{allocate_bytes(Message::kMaxBytes, at::kCPU)};
  const Span bytes = span_of(inbox[0]);
  try {
    while (true) {
      const auto work = backend_->recvAnysource(inbox, tags::kControl);
      {
        const std::lock_guard lock(mutex_);
        listening_ = work;
      }
      if (closing_ || !work->wait(Ticker::kForever)) {
        return;
      }
      if (const auto message = decode({bytes.data, Message::kMaxBytes})) {
        handle(work->sourceRank(), *message);
      }
    }
  } catch (const std::exception&) {
    ping_all();
    report(c10::str("rank ", job_rank(),
                    " lost its connection to another rank, which exited or was "
                    "killed. Look for that rank's own error."));
  }
}

void Channel::handle(int source, const Message& message) {
  try {
    if (message.type == Message::Type::kAbort) {
      const auto fault =
          std::clamp(static_cast<Fault>(message.number), Fault::kInterrupt, Fault::kLoss);
      record_failure(message.text, fault);
      if (linked_ != nullptr) {
        linked_->report(message.text, fault);
      }
    } else if (message.type == Message::Type::kLeaving) {
      ++departures_;
    } else if (message.type == Message::Type::kQuery) {
      post(source, {.type = Message::Type::kStanding, .text = standing()});
    } else if (message.type == Message::Type::kStanding) {
      const std::lock_guard lock(mutex_);
      standings_[source] = message.text;
    } else if (message.type == Message::Type::kPing) {
      check_for_deadlock(source, message);
    } else if (!is_stopped() && handler_) {
      handler_(source, message);
    }
  } catch (const std::exception& error) {
    report(c10::str("rank ", job_rank(), " could not answer rank ", job_rank(source), ": ",
                    error.what()));
  }
}

void Channel::reap() {
  const NoDispatchGuard hidden;
  std::unique_lock lock(mutex_);
  auto next_beat = Clock::now() + kHeartbeat;
  while (true) {
    // Each rank watches the next, so a death is found even if those who wait are waiting for
    // others.
    if (!outbox_changed_.wait_until(lock, next_beat,
                                    [&] { return closing_ || !outbox_.empty(); })) {
      next_beat = Clock::now() + kHeartbeat;
      lock.unlock();
      ping(peers_.front(), order_.heartbeat());
      lock.lock();
      continue;
    }
    if (closing_) {
      return;
    }
    Transfer& oldest = *outbox_.front();
    lock.unlock();
    bool over = true;
    try {
      over = oldest.poll();
    } catch (const c10::Error&) {  // The loss of the peer is on record, for the next wait to throw.
    }
    lock.lock();
    if (over) {
      TransferPtr done = std::move(outbox_.front());
      outbox_.pop_front();
      outbox_changed_.notify_all();
      lock.unlock();
      done.reset();
      lock.lock();
    }
  }
}

// Writing to a dead peer fails.
void Channel::ping(int peer, const Message& message) {
  try {
    if (peer != rank_ && !is_stopped() && !leaving_) {
      post(peer, message);
    }
  } catch (const c10::Error&) {  // Its loss is on record.
  }
}

void Channel::ping_all() {
  for (const int peer : peers_) {
    ping(peer);
  }
}

void Channel::post(int peer, const Message& message) {
  control_messages_ += message.type != Message::Type::kPing ? 1 : 0;
  std::vector<std::byte> bytes = encode(message);
  const at::Tensor buffer = allocate_bytes(static_cast<int64_t>(bytes.size()), at::kCPU);
  std::copy(bytes.begin(), bytes.end(), span_of(buffer).data);
  auto exchange = std::make_unique<Exchange>(*this);
  exchange->keep(buffer);
  exchange->send(peer, tags::kControl, span_of(buffer));
  finish_later(std::move(exchange));
}

void Channel::post_to_all(const Message& message) {
  for (const int peer : peers_) {
    try {
      post(peer, message);
    } catch (const c10::Error&) {  // That peer's loss is on record; the others must still hear.
    }
  }
}

void Channel::finish_later(TransferPtr transfer) {
  {
    const std::lock_guard lock(mutex_);
    outbox_.push_back(std::move(transfer));
  }
  outbox_changed_.notify_all();
}

}  // namespace lazyshard

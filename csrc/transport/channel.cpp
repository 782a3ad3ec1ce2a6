#include "csrc/transport/channel.h"

#include <c10/util/ScopeExit.h>

#include <numeric>

#include "csrc/device/no_dispatch_guard.h"
#include "csrc/transport/exchange.h"
#include "csrc/transport/interrupts.h"

namespace lazyshard {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kFlushTime{200};
constexpr std::chrono::milliseconds kSurveyTime{1000};
constexpr std::chrono::milliseconds kHeartbeat{1000};
constexpr int kTicksPerPing = 50;
constexpr int kTicksPerInterruptCheck = 10;

}  // namespace

Channel::Channel(BackendPtr backend, std::vector<int> job_ranks, std::chrono::milliseconds timeout)
    : backend_(std::move(backend)),
      rank_(backend_ ? backend_->getRank() : 0),
      size_(backend_ ? backend_->getSize() : 1),
      job_ranks_(std::move(job_ranks)),
      timeout_(timeout),
      ticker_(backend_ ? std::make_unique<Ticker>() : nullptr) {}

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
  broken_ = failed_;
  record_failure(c10::str("rank ", job_rank(), " has left the job."));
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
      record_failure(message.text);
      if (linked_ != nullptr) {
        linked_->report(message.text);
      }
    } else if (message.type == Message::Type::kQuery) {
      post(source, {.type = Message::Type::kStanding, .text = standing()});
    } else if (message.type == Message::Type::kStanding) {
      const std::lock_guard lock(mutex_);
      standings_[source] = message.text;
    } else if (message.type != Message::Type::kPing && !failed_ && handler_) {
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
      ping((rank_ + 1) % size_);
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
void Channel::ping(int peer) {
  try {
    if (peer != rank_ && !failed_ && !leaving_) {
      post(peer, {});
    }
  } catch (const c10::Error&) {  // Its loss is on record.
  }
}

void Channel::ping_all() {
  for (int peer = 0; peer < size_; ++peer) {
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
  for (int peer = 0; peer < size_; ++peer) {
    try {
      if (peer != rank_) {
        post(peer, message);
      }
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

bool Channel::poll(Transfer& transfer) {
  try {
    return transfer.poll();
  } catch (const std::exception&) {
    ping_all();
    if (linked_ != nullptr) {
      linked_->ping_all();
    }
    check();
    throw;
  }
}

void Channel::await(Transfer& transfer, std::string_view doing,
                    const std::function<void()>& on_tick) {
  check();
  if (poll(transfer)) {
    return;
  }
  const auto set_waiting = [&](std::string_view text) {
    const std::lock_guard lock(mutex_);
    waiting_ = text;
  };
  set_waiting(doing);
  const auto done = c10::make_scope_exit([&] { set_waiting({}); });
  const auto deadline = Clock::now() + timeout_.load();
  int ticks = 0;
  do {
    check();
    if (Clock::now() > deadline) {
      fail(survey());
    }
    awaited_rank_ = transfer.awaited_rank();
    if (++ticks % kTicksPerPing == 0 && transfer.awaited_rank() >= 0) {
      ping(transfer.awaited_rank());  // The wait may not be on a socket.
    }
    if (ticks % kTicksPerInterruptCheck == 0) {
      check_for_interrupt();
    }
    if (on_tick) {
      on_tick();
    }
  } while (!poll(transfer));
}

// A wait that is given up leaves its messages half exchanged, so the job cannot go on.
void Channel::check_for_interrupt() {
  try {
    throw_if_interrupted();
  } catch (...) {
    report(c10::str("rank ", job_rank(), " was interrupted while it waited for the others."));
    throw;
  }
}

std::string Channel::waiting() {
  const std::lock_guard lock(mutex_);
  const int peer = awaited_rank_;
  return c10::str(waiting_,
                  waiting_.empty() || peer < 0 ? "" : c10::str(" (on rank ", job_rank(peer), ")"));
}

std::string Channel::standing() {
  std::string wait = waiting();
  if (wait.empty() && linked_ != nullptr) {
    wait = linked_->waiting();
  }
  const std::lock_guard lock(mutex_);
  return c10::str(wait.empty() ? "is in the program's own code" : "is waiting ", wait,
                  ", after fence ", epoch_, " (", position_, ")");
}

std::string Channel::survey() {
  post_to_all({.type = Message::Type::kQuery});
  const std::string mine = standing();
  std::unique_lock lock(mutex_);
  standings_[rank_] = mine;
  const auto deadline = Clock::now() + kSurveyTime;
  while (std::ssize(standings_) < size_ && Clock::now() < deadline) {
    outbox_changed_.wait_for(lock, kTick);
  }
  std::string text = c10::str("rank ", job_rank(), " timed out after ",
                              std::chrono::duration<double>(timeout_.load()).count(), " s.");
  for (int rank = 0; rank < size_; ++rank) {
    const auto found = standings_.find(rank);
    text += c10::str("\n  rank ", job_rank(rank), " ",
                     found != standings_.end() ? found->second : "does not answer");
  }
  return text +
         "\nEvery rank must make the same writes, backward() calls and optimizer steps. If a rank "
         "is only slow, pass a longer timeout to shard().";
}

void Channel::set_position(std::string_view position, int64_t epoch) {
  const std::lock_guard lock(mutex_);
  position_ = position;
  epoch_ = epoch;
}

void Channel::record_failure(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (failure_.empty()) {
    failure_ = reason;
    failed_ = true;
  }
}

void Channel::report(const std::string& reason) noexcept {
  if (!failed_) {
    record_failure(reason);
    post_to_all({.type = Message::Type::kAbort, .text = reason});
    if (linked_ != nullptr) {
      linked_->report(reason);
    }
  }
}

void Channel::check() {
  // The text never changes once the flag is set.
  TORCH_CHECK_WITH(DistError, !failed_, "lazyshard: ", failure_);
}

void Channel::fail(const std::string& reason) {
  report(reason);
  C10_THROW_ERROR(DistError, "lazyshard: " + failure_);
}

void Channel::lost(int peer) {
  fail(c10::str("rank ", job_rank(peer), " exited or was killed while rank ", job_rank(),
                " still needed it. Look for that rank's own error."));
}

}  // namespace lazyshard

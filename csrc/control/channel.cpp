#include "csrc/control/channel.h"

#include <pthread.h>

#include "csrc/control/device_transfer.h"
#include "csrc/device/no_dispatch_guard.h"

namespace lazyshard {

static_assert(Message::kMaxBytes <= Connection::kMaxEagerBytes);

Channel::Channel(std::vector<Descriptor> sockets, int rank, std::vector<int> global_ranks,
                 std::chrono::milliseconds timeout, Watchdog& watchdog)
    : rank_(rank),
      global_ranks_(std::move(global_ranks)),
      watchdog_(watchdog),
      timeout_(timeout),
      link_(std::move(sockets)) {
  for (int step = 1; step < size(); ++step) {
    peers_.push_back((rank_ + step) % size());
  }
}

void Channel::subscribe(Message::Type type, Handler handler) {
  handlers_.emplace(type, std::move(handler));
}

void Channel::start() {
  if (size() > 1) {
    link_.start({[this](int source, auto bytes) { deliver(source, bytes); },
                 [this] { watchdog_.send_heartbeat(*this); }});
    service_ = std::thread([this] { serve(); });
  }
}

void Channel::close() {
  if (service_.joinable()) {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    inbox_changed_.notify_one();
    service_.join();
  }
  link_.close();
}

void Channel::deliver(int source, std::span<const std::byte> bytes) {
  std::optional<Message> message = decode(bytes);
  if (!message) {
    return;
  }
  if (message->is_for_watchdog()) {
    run_handler(source, [&] { watchdog_.handle(*this, source, *message); });
    return;
  }
  if (message->type == Message::Type::kOffer || message->type == Message::Type::kWrite) {
    run_handlers(source, *message);
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    inbox_.emplace_back(source, std::move(*message));
  }
  inbox_changed_.notify_one();
}

void Channel::serve() {
  pthread_setname_np(pthread_self(), "lazyshard-serve");
  while (true) {
    std::unique_lock lock(mutex_);
    inbox_changed_.wait(lock, [&] { return closing_ || !inbox_.empty(); });
    if (closing_) {
      return;
    }
    const std::pair<int, Message> next = std::move(inbox_.front());
    inbox_.pop_front();
    lock.unlock();
    run_handlers(next.first, next.second);
  }
}

void Channel::run_handlers(int source, const Message& message) {
  const NoDispatchGuard hidden;
  const auto found = handlers_.find(message.type);
  if (found != handlers_.end() && !watchdog_.is_stopped()) {
    run_handler(source, [&] { found->second(source, message); });
  }
}

void Channel::run_handler(int source, const std::function<void()>& handler) {
  try {
    handler();
  } catch (const std::exception& error) {
    watchdog_.report(c10::str("rank ", global_rank(), " could not answer rank ",
                              global_rank(source), ": ", error.what()));
  }
}

void Channel::await_on_host(StreamPoint point, std::string_view doing, Fault tolerated) {
  if (point) {
    DeviceTransfer transfer(std::nullopt, std::move(point));
    transfer.end_on_host();
    await(transfer, doing, tolerated);
    watchdog_.confirm(tolerated);
  }
}

void Channel::post(int peer, const Message& message) {
  control_messages_ += message.type != Message::Type::kPing ? 1 : 0;
  if (!link_.send_message(peer, encode(message))) {
    watchdog_.fail_for_loss_of(global_rank(peer));
  }
}

void Channel::post_to_all(const Message& message) {
  for (const int peer : peers_) {
    try {
      post(peer, message);
    } catch (const c10::Error&) {  // That peer's loss is on record; the others must still hear.
    }
  }
}

}  // namespace lazyshard

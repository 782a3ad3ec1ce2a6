#include "csrc/control/write_offers.h"

#include "csrc/process/gil.h"

namespace lazyshard {

WriteOffers::WriteOffers(Channel& row, Channel& column)
    : row_(row), tree_(row, column, Message::Type::kWrite, Among::kMesh) {
  for (Channel* channel : {&row, &column}) {
    channel->subscribe(Message::Type::kWrite, [this, channel](int source, const Message& message) {
      const std::lock_guard lock(mutex_);
      tree_.handle(*channel, source, message);
      update();
    });
  }
}

void WriteOffers::decide(uint64_t subject, std::chrono::milliseconds patience,
                         std::unique_lock<std::mutex>& lock) {
  subject_ = subject;
  state_ = State::kOpen;
  deadline_ = Clock::now() + std::min(patience, row_.timeout() / 2);
  is_stalled_ = declines_ > 0;  // Ranks that agree seldom differ by a tick, and say no more.
  tree_.offer(subject, Among::kMesh, {});
  update();
  lock.unlock();
  Condition decided([&] {
    std::unique_lock waiting(mutex_);
    if (changed_.wait_for(waiting, kTick, [&] { return state_ >= State::kCommitted; })) {
      return true;
    }
    is_stalled_ = true;
    update();
    return false;
  });
  {
    const WithoutGil released;
    row_.await(decided, "for the other ranks");
  }
  lock.lock();
}

bool WriteOffers::agree(uint64_t subject, std::chrono::milliseconds patience) {
  row_.watchdog().check();
  std::unique_lock lock(mutex_);
  if (!others_are_silent_) {
    decide(subject | 1U, patience, lock);
  }
  const bool is_committed = std::exchange(state_, State::kIdle) == State::kCommitted;
  declines_ += is_committed ? 0 : 1;
  update();
  return is_committed;
}

bool WriteOffers::joins_backward() {
  row_.watchdog().check();
  std::unique_lock lock(mutex_);
  decide(kIdleBackward, row_.timeout(), lock);
  return std::exchange(state_, State::kIdle) == State::kCommitted ||
         objection_ == OfferTree::Objection::kWaitsForAnother;
}

void WriteOffers::update() {
  do {
    while (const auto event = tree_.next_event()) {
      apply(*event);
    }
    judge_stalls();
  } while (tree_.has_events());
}

void WriteOffers::apply(const OfferTree::Event& event) {
  using Kind = OfferTree::Event::Kind;
  if (event.kind == Kind::kStalled) {
    others_are_silent_ = false;
  } else if (event.subject != subject_ ||
             (state_ != State::kOpen && state_ != State::kWithdrawing)) {
    return;
  } else if (event.kind == Kind::kCommitted) {
    state_ = State::kCommitted;
    ++commits_;
    declines_ = 0;
    others_are_silent_ = false;
    changed_.notify_all();
  } else if (event.kind == Kind::kWithdrawn) {
    state_ = State::kDeclined;
    changed_.notify_all();
  } else if (state_ == State::kOpen) {
    objection_ = event.objection;
    others_are_silent_ = event.objection == OfferTree::Objection::kSilent;
    state_ = State::kWithdrawing;
    tree_.withdraw(subject_);
  }
}

// A stall's `position`, `progress` and `weight` hold the collectives, commits and declines. For a
// backward, `progress` is the lone ones.
void WriteOffers::judge_stalls() {
  using Objection = OfferTree::Objection;
  const bool is_open = state_ == State::kOpen;
  if (is_open && is_stalled_) {
    if (Clock::now() > deadline_) {
      return tree_.object(subject_, Objection::kSilent);
    }
    tree_.report(subject_, {collectives_, barriers_,
                            subject_ == kIdleBackward ? lone_backwards_ : commits_, declines_});
  }
  const std::tuple mine(collectives_, commits_, declines_);
  for (const auto& [subject, stall] : tree_.stalls()) {
    const std::tuple theirs(stall.position, stall.progress, stall.weight);
    if (stall.barriers != barriers_ || (is_open && subject == subject_)) {
      continue;
    }
    if (subject == kIdleBackward) {
      const bool is_ahead =
          std::pair(collectives_, lone_backwards_) > std::pair(stall.position, stall.progress);
      if (is_ahead || at_barrier_) {
        return tree_.object(
            subject, at_backward_ && !is_ahead ? Objection::kWaitsForAnother : Objection::kAhead);
      }
    } else if (at_barrier_ || mine > theirs ||
               (is_open && (mine == theirs || subject_ == kIdleBackward))) {
      return tree_.object(subject, Objection::kAhead);
    }
  }
}

void WriteOffers::count_lone_backward() {
  const std::lock_guard lock(mutex_);
  ++lone_backwards_;
  update();
}

void WriteOffers::pass_over() {
  const std::lock_guard lock(mutex_);
  ++declines_;
  update();
}

void WriteOffers::count_collective() {
  const std::lock_guard lock(mutex_);
  ++collectives_;
  commits_ = declines_ = lone_backwards_ = 0;
  others_are_silent_ = false;
  update();
}

void WriteOffers::reach_barrier(bool opens_backward) {
  const std::lock_guard lock(mutex_);
  at_barrier_ = true;
  at_backward_ = opens_backward;
  update();
}

void WriteOffers::pass_barrier() {
  const std::lock_guard lock(mutex_);
  ++barriers_;
  collectives_ = commits_ = declines_ = lone_backwards_ = 0;
  at_barrier_ = at_backward_ = others_are_silent_ = false;
  update();
}

}  // namespace lazyshard
